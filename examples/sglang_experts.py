"""Replaces the routed experts of a torch module that is laid out as SGLang's FusedMoE is."""

import torch

import intelgemm as ig


class Experts(torch.nn.Module):
    """It stands for the engine's module: int8 experts, with a scale for each output channel."""

    def __init__(self, experts: int, hidden: int, width: int) -> None:
        super().__init__()
        for name, oc, ic in (("w13", 2 * width, hidden), ("w2", hidden, width)):
            self.register_buffer(
                f"{name}_weight", torch.randint(-127, 128, (experts, oc, ic), dtype=torch.int8)
            )
            self.register_buffer(f"{name}_weight_scale", (torch.rand(experts, oc, 1) + 1) / 100 / ic**0.5)

    def forward(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        w13 = (self.w13_weight * self.w13_weight_scale)[topk_ids]
        w2 = (self.w2_weight * self.w2_weight_scale)[topk_ids]
        gate, up = torch.einsum("tkoi,ti->tko", w13, x).chunk(2, dim=-1)
        return torch.einsum("tkoi,tki,tk->to", w2, torch.nn.functional.silu(gate) * up, topk_weights)


class PackedExperts(torch.nn.Module):
    def __init__(self, experts: Experts) -> None:
        super().__init__()
        weights = experts.w13_weight, experts.w2_weight
        self.moe = ig.MoE.from_stacked(*weights, experts.w13_weight_scale, experts.w2_weight_scale)

    def forward(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        return self.moe(x, topk_ids, topk_weights)


if __name__ == "__main__":
    layer = torch.nn.ModuleDict({"experts": Experts(experts=8, hidden=512, width=128)})
    x = torch.randn(4, 512)
    routing = torch.randn(4, 8).softmax(dim=-1).topk(2)
    before = layer["experts"](x, *routing)
    layer["experts"] = PackedExperts(layer["experts"])  # which frees the stacks
    after = layer["experts"](x, *routing)
    print(f"relative error: {(after - before).norm() / before.norm():.4f}")
