"""Arithmetic and word problems, with a calculator at hand."""
