"""Optimizers that do what makes sharing out hard. Jobs name them as `tests.support.optimizers.NAME`."""

import random

import numpy as np
import torch


class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, **kwargs):
        super().__init__(params, {"lr": lr, **kwargs})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(group["lr"] * self.direction(weight, group))

    def direction(self, weight, group):
        return weight.grad * group.get("boost", 1)


class Restless(Plain):
    """It draws from every generator, counts in its group and in an attribute, and remembers the first weights."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr, count=0)
        self.calls = 0
        self.own = random.Random(torch.randint(1000, ()).item())
        self.first = {weight: weight.detach().clone() for group in self.param_groups for weight in group["params"]}

    def direction(self, weight, group):
        self.calls += 1
        group["count"] += 1
        noise = torch.randn_like(weight) * random.random() * np.random.rand() * self.own.random()
        return weight.grad / group["count"] + noise / self.calls + (weight - self.first[weight])


class Forgetful(Plain):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.counter = iter(range(1, 10**6))

    def direction(self, weight, group):
        return weight.grad / next(self.counter)


class Unscheduled(Plain):
    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] = self.defaults["lr"]
        super().step()
