"""Tools that an agent can call."""

from ragenv.tools.protocol import Tool, ToolResult, function_tool

__all__ = ["Tool", "ToolResult", "function_tool"]
