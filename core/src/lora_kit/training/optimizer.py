"""AdamW in float32, with clipping, loss scaling for float16, and a state that safetensors can hold."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lora_kit.common import LoraKitError
from lora_kit.settings import TrainSettings

_STEPS_BEFORE_DOUBLING = 200
_B_FACTORS = (".lora_B.weight", ".lora_embedding_B", ".b")  # the last is a stack of experts'


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], settings: TrainSettings, base_dtype: torch.dtype
    ) -> None:
        self._parameters = {key: parameter for key, parameter in parameters.items() if parameter.requires_grad}
        if not self._parameters:
            raise LoraKitError(
                "The active adapter is frozen, so there is nothing to train. Load it with trainable=True."
            )
        # Updates smaller than a 16-bit weight's last digit would vanish, so those weights have a float32 original.
        self._masters = {key: parameter.detach().float() for key, parameter in self._parameters.items()}
        self._clip = settings.clip
        self._scales_loss = base_dtype == torch.float16
        self.loss_scale, self._good_steps = 1024.0 if self._scales_loss else 1.0, 0
        fused = all(master.device.type in ("cpu", "cuda", "mps", "xpu") for master in self._masters.values())
        groups: dict[float, list[Tensor]] = {}
        for key, master in self._masters.items():
            groups.setdefault(settings.loraplus_ratio if key.endswith(_B_FACTORS) else 1.0, []).append(master)
        self._adam = torch.optim.AdamW(
            [{"params": masters, "ratio": ratio} for ratio, masters in groups.items()],
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            eps=settings.adam_eps,
            fused=fused,
        )
        self.zero_gradients()

    def zero_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def gradients(self) -> list[Tensor]:
        """Float32 and unscaled, with zeros for a parameter that no pass reached."""
        found = []
        for key, parameter in self._parameters.items():
            master = self._masters[key]
            master.grad = torch.zeros_like(master) if parameter.grad is None else parameter.grad.float()
            found.append(master.grad.div_(self.loss_scale) if self._scales_loss else master.grad)
        return found

    def step(self, gradients: list[Tensor], learning_rate: float, loss_is_finite: bool) -> float:
        """Return the gradient's norm before clipping. If that or the loss is not finite, change no weight."""
        norm = nn.utils.get_total_norm(gradients)
        finite = loss_is_finite and math.isfinite(norm)
        if finite:
            if self._clip:
                nn.utils.clip_grads_with_norm_(self._masters.values(), self._clip, norm)
            for group in self._adam.param_groups:
                group["lr"] = learning_rate * group["ratio"]
            self._adam.step()
            self._publish()
        if self._scales_loss:
            self._good_steps = (self._good_steps + 1) * finite
            self.loss_scale *= 0.25 if not finite else 2 if self._good_steps % _STEPS_BEFORE_DOUBLING == 0 else 1
        self._adam.zero_grad()
        self.zero_gradients()
        return float(norm) if finite else math.nan

    def state(self) -> dict[str, Tensor]:
        """The weights at full precision, and all else that the next step depends on."""
        state = {"loss_scale": torch.tensor([self.loss_scale, self._good_steps], dtype=torch.float64)}
        for key, master in self._masters.items():
            for kind, tensor in {"weight": master, **self._adam.state.get(master, {})}.items():
                state[f"{kind}/{key}"] = tensor.cpu().contiguous()
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.loss_scale, self._good_steps = float(state["loss_scale"][0]), int(state["loss_scale"][1])
        for key, master in self._masters.items():
            master.copy_(state[f"weight/{key}"])
            if f"step/{key}" in state:
                kinds = ("step", "exp_avg", "exp_avg_sq")
                self._adam.state[master] = {kind: state[f"{kind}/{key}"].to(master.device, copy=True) for kind in kinds}
        self._publish()

    @torch.no_grad()
    def _publish(self) -> None:
        for key, parameter in self._parameters.items():
            if parameter.dtype != torch.float32:
                parameter.copy_(self._masters[key])
