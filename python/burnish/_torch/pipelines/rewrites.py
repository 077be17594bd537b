"""Changes to a twin that keep its results, and let one trace of it serve every image size."""

from __future__ import annotations

from collections.abc import Sequence

from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional


class _Upsample(nn.Module):
    """Upsample2D without its comparisons of sizes, which only choose a memory layout."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, image: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        factor = 2.0 if output_size is None else None
        larger: Tensor = self.conv(functional.interpolate(image, output_size, factor))
        return larger


def _is_plain_upsample(layer: nn.Module) -> bool:
    return (
        type(layer) is Upsample2D
        and layer.norm is None
        and bool(layer.interpolate and layer.use_conv and not layer.use_conv_transpose)
        and layer.name == "conv"
    )


def free_sizes(twin: nn.Module) -> nn.Module:
    for path, layer in list(twin.named_modules()):
        if path and _is_plain_upsample(layer):
            twin.set_submodule(path, _Upsample(layer.get_submodule("conv")))
    # A UNet upsamples to its skip connections' sizes only if the image is no multiple of
    # 2**num_upsamplers. That is right for multiples too, so let no image be one.
    if hasattr(twin, "num_upsamplers"):
        vars(twin)["num_upsamplers"] = 30
    return twin
