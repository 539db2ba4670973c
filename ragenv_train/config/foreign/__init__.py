"""Takes settings under the names that RAGEN, verl, verl-tool, meow-tea-taro and cosmos-rl give them."""
