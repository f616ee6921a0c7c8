"""A network whose outputs are its parameters, for testing objectives on known logits."""

from webseg_jax.settings import BackboneSettings, HeadSettings


class FakeNetwork:
    backbone_settings = BackboneSettings(frozen=False, dtype="float32")
    head_settings = HeadSettings()

    def clone(self, **_):
        return self

    def apply(self, variables, *_, mutable=(), **__):
        return (variables["params"], {}) if mutable else variables["params"]
