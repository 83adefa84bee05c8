"""Sinkhorn's algorithm as textbooks give it."""

import math

import torch

# Rows in x, rows in y, columns, epsilon.
CASES = [(128, 128, 13, 0.39), (37, 50, 40, 1.0), (20, 9, 2, 0.03), (1, 5, 3, 0.1), (1, 1, 1, 1.0)]


def clouds(n, m, d):
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(2, k, d, dtype=torch.float64, generator=generator) for k in (n, m))
    return x, 0.8 * y + 0.3


def transport(x, y, epsilon):
    cost = (x[:, :, None] - y[:, None]).square().sum(3) / 2

    def softmin(costs, dim):
        return -epsilon * ((-costs / epsilon).logsumexp(dim) - math.log(costs.shape[dim]))

    g = torch.zeros_like(cost[:, 0])
    with torch.no_grad():
        for _ in range(20_000):
            update = softmin(cost - softmin(cost - g[:, None], 2)[..., None], 1)
            if x is y:  # alternating updates crawl on the symmetric problem
                update = (g + softmin(cost - g[:, None], 2)) / 2
            g, change = update, (update - g).abs().max()
            if change < 1e-11:
                break
    return softmin(cost - g[:, None], 2).mean(1) + g.mean(1)


def converged(x, y, epsilon):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    value = transport(x, y, epsilon) - (transport(x, x, epsilon) + transport(y, y, epsilon)) / 2
    return value.detach(), *torch.autograd.grad(value.sum(), (x, y))
