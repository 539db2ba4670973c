"""An environment whose tool gives images."""

from ragenv import TextEnv
from tests.pictures import noise


class Camera(TextEnv):
    """Opens with `noise(0)`. Each call of its tool gives the next, and any other reply wins."""

    tools = ({"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}},)

    def __init__(self, side=32):
        super().__init__()
        self.side = side

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.views = 0
        return self._view(), {}

    def step(self, action):
        if not action.startswith("{"):
            return "Right.", 1.0, True, False, {"success": True}
        self.views += 1
        return self._view(), 0.0, False, False, {}

    def _view(self):
        image = noise(self.views, self.side, self.side)
        return {"text": f"View {self.views}:", "image": image.pixels}
