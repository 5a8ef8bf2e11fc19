"""An int8 key/value cache for beam search with grouped-query attention, in plain PyTorch."""

import torch
import torch.nn.functional as F

import qcompile

BEAMS, HEADS, GROUP, LENGTH, WIDTH = 4, 2, 4, 256, 64


class BeamCache(torch.nn.Module):
    """Keys and values are codes, with a scale for each token of each head."""

    def __init__(
        self, beams: int = BEAMS, heads: int = HEADS, length: int = LENGTH, width: int = WIDTH
    ) -> None:
        super().__init__()
        for name in ("key", "value"):
            self.register_buffer(
                f"{name}s", torch.zeros(beams, heads, length, width, dtype=torch.int8)
            )
            self.register_buffer(f"{name}_scales", torch.ones(beams, heads, length, 1))

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, at: torch.Tensor
    ) -> torch.Tensor:
        """Appends tokens at the positions `at`, and attends to all up to those."""
        real = []
        for codes, scales, new in (
            (self.keys, self.key_scales, key),
            (self.values, self.value_scales, value),
        ):
            step = (new.abs().amax(3, keepdim=True) / 127).clamp(min=1e-12)
            codes[:, :, at], scales[:, :, at] = (new / step).round().to(torch.int8), step
            real.append((codes * scales).repeat_interleave(query.shape[1] // new.shape[1], dim=1))
        return F.scaled_dot_product_attention(
            query, *real, torch.arange(self.keys.shape[2]) <= at[:, None]
        )

    def reorder(self, parents: torch.Tensor) -> None:
        """Each beam goes on from its parent's history."""
        for buffer in self.buffers():
            buffer.copy_(buffer[parents])


def step_inputs(position: int, beams: int = BEAMS, heads: int = HEADS) -> tuple[torch.Tensor, ...]:
    query = torch.randn(beams, heads * GROUP, 1, WIDTH)
    return query, *torch.randn(2, beams, heads, 1, WIDTH), torch.tensor([position])


def main() -> None:
    torch.manual_seed(0)
    cache, twin = BeamCache(), BeamCache()
    step = qcompile.compile(cache, step_inputs(0))
    reorder = qcompile.compile(cache.reorder, (torch.arange(BEAMS),))
    print(step.report, end="\n\n")
    worst = 0.0
    for position in range(100):
        inputs, parents = step_inputs(position), torch.randint(BEAMS, (BEAMS,))
        worst = max(worst, float((step(*inputs) - twin(*inputs)).abs().max()))
        reorder(parents)
        twin.reorder(parents)
    equal = all(map(torch.equal, cache.buffers(), twin.buffers()))
    print(
        f"After 100 steps and reorders, the cache {'equals' if equal else 'DIFFERS FROM'} eager's."
    )
    print(f"Attention was at most {worst:.1e} from eager's.")
    size = sum(buffer.nbytes for buffer in cache.buffers())
    print(f"The cache has {size:,} bytes, and a step needs {step.report.arena_bytes:,} of scratch.")


if __name__ == "__main__":
    main()
