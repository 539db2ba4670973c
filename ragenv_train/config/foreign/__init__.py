"""Takes settings under the names that RAGEN, verl, verl-tool, meow-tea-taro and cosmos-rl give them."""

from ragenv_train.config.foreign.translation import Translation, read_config

__all__ = ["Translation", "read_config"]
