"""MicroAdam as fast as plain PyTorch makes it, as a peer for the benchmark.

Unlike the reference in cuda-tools, it spends nothing on ties, exact rounding, stochastic rounding
or non-finite values, and it works in place and in the weights' dtype wherever it can.
"""

import math

import torch
from torch.nn import functional

BLOCK, QUANT_BLOCK, WINDOW, KEPT = 4096, 64, 10, math.ceil(4096 * 0.01)
LR, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-8


class PlainMicroAdam(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            gradient = weight.grad.flatten()
            if padding := -len(gradient) % BLOCK:
                gradient = functional.pad(gradient, (0, padding))
            state = self.state[weight] or self._start(self.state[weight], gradient)
            state["step"] += 1
            self._compress(state, gradient)
            self._move(state, weight)

    @staticmethod
    def _start(state, gradient):
        ranges, window = len(gradient) // QUANT_BLOCK, (len(gradient) // BLOCK, WINDOW, KEPT)
        state["step"] = 0
        state["codes"] = gradient.new_zeros(ranges, QUANT_BLOCK // 2, dtype=torch.uint8)
        state["bounds"] = gradient.new_zeros(2, ranges, 1, dtype=torch.bfloat16)
        state["offsets"] = gradient.new_zeros(window, dtype=torch.int16)
        state["values"] = gradient.new_zeros(window, dtype=torch.bfloat16)
        return state

    @staticmethod
    def _compress(state, gradient):
        lo, hi = state["bounds"].to(gradient.dtype)
        codes = torch.cat([state["codes"] >> 4, state["codes"] & 15], dim=1)
        error = codes.to(gradient.dtype).mul_((hi - lo) / 15).add_(lo)
        blocks = error.view(-1).add_(gradient).view(-1, BLOCK)
        chosen = blocks.abs().topk(KEPT, sorted=False).indices
        row = (state["step"] - 1) % WINDOW
        state["offsets"][:, row], state["values"][:, row] = chosen, blocks.gather(1, chosen)
        blocks.scatter_(1, chosen, 0)
        lo, hi = error.amin(1, keepdim=True), error.amax(1, keepdim=True)
        codes = error.sub_(lo).mul_(15 / (hi - lo).clamp_(min=1e-4)).add_(0.5).to(torch.uint8)
        high, low = codes.chunk(2, dim=1)
        torch.add(low, high, alpha=16, out=state["codes"])
        state["bounds"][0], state["bounds"][1] = lo, hi

    @staticmethod
    def _move(state, weight):
        step, values = state["step"], state["values"].float()
        ages = ((step - 1 - torch.arange(WINDOW, device=weight.device)) % WINDOW)[:, None]
        offsets = state["offsets"].flatten(1).long()

        def moment(beta, terms):
            terms = terms * (beta**ages * ((1 - beta) / (1 - beta**step)))
            sums = terms.new_zeros(len(terms), BLOCK).scatter_add_(1, offsets, terms.flatten(1))
            return sums.view(-1)[: weight.numel()].view(weight.shape)

        denominator = moment(BETA2, values.square()).sqrt_().add_(EPS)
        weight.addcdiv_(moment(BETA1, values), denominator, value=-LR)
