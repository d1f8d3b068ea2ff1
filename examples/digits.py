"""Trains a small convolutional network, written in TC, on scikit-learn's 8 x 8 digits.

No backward pass is written: the compiler derives it. The same network trains in PyTorch from the same start, and the
two losses are printed side by side. Needs `pip install torch scikit-learn`.
"""

import argparse
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import tc

NETWORK = tc.define("""
def scores(
    float(B, 1, 8, 8) images, float(C, 1, 3, 3) K1, float(C) b1, float(D, C, 3, 3) K2, float(D) b2,
    float(N, D, 2, 2) W, float(N) bias
) -> (S) {
    H = max_pool2d(relu(conv2d(images, K1, b1, padding=1)), 2)
    H = relu(conv2d(H, K2, b2, stride=2, padding=1))
    S(b, n) +=! H(b, d, y, x) * W(n, d, y, x)
    S(b, n) = S(b, n) + bias(n)
}

def loss(
    float(B, 1, 8, 8) images, int64(B) labels, float(C, 1, 3, 3) K1, float(C) b1, float(D, C, 3, 3) K2, float(D) b2,
    float(N, D, 2, 2) W, float(N) bias
) -> (L) {
    L = cross_entropy(scores(images, K1, b1, K2, b2, W, bias), labels)
}
""")
BATCH, TRAINING = 64, 1408  # the other 389 images are for the test

Tensors = Sequence[torch.Tensor]


def pytorch_loss(images: torch.Tensor, labels: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    k1, b1, k2, b2, w, bias = weights
    hidden = F.max_pool2d(F.conv2d(images, k1, b1, padding=1).relu(), 2)
    hidden = F.conv2d(hidden, k2, b2, stride=2, padding=1).relu()
    return F.cross_entropy(F.linear(hidden.flatten(1), w.flatten(1), bias), labels)


def initial_weights(device: str) -> Tensors:
    generator, weights = torch.Generator().manual_seed(0), []
    for shape in ((16, 1, 3, 3), (32, 16, 3, 3), (10, 32, 2, 2)):
        weight = torch.randn(shape, generator=generator)
        weights += [weight * (2 / weight[0].numel()) ** 0.5, 0.1 * torch.randn(shape[0], generator=generator)]
    return [weight.to(device).requires_grad_() for weight in weights]


def train(loss: Callable[..., torch.Tensor], images: torch.Tensor, labels: torch.Tensor, epochs: int) -> tuple:
    """The weights, and each epoch's mean loss and seconds."""
    weights, history = initial_weights(str(images.device)), []
    optimiser, generator = torch.optim.SGD(weights, lr=0.03, momentum=0.9), torch.Generator().manual_seed(1)
    for _ in range(epochs):
        start, losses = time.perf_counter(), []
        for rows in torch.randperm(len(images), generator=generator).split(BATCH):
            optimiser.zero_grad()
            losses.append(loss(images[rows], labels[rows], *weights))
            losses[-1].backward()
            optimiser.step()
        history.append((torch.stack(losses).mean().item(), time.perf_counter() - start))
    return weights, history


def main(argv: Sequence[str] | None = None) -> tuple[float, list[float], list[float]]:
    """The test accuracy, and each epoch's loss in tc and in PyTorch."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    torch.backends.cudnn.allow_tf32 = False  # tc keeps float's precision, so the comparison must too

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(2))
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)[order].to(options.device)
    labels = torch.tensor(digits.target, dtype=torch.int64)[order].to(options.device)
    weights, ours = train(NETWORK.loss, images[:TRAINING], labels[:TRAINING], options.epochs)
    _, theirs = train(pytorch_loss, images[:TRAINING], labels[:TRAINING], options.epochs)

    print("epoch   tc loss  PyTorch loss     tc ms  PyTorch ms")
    for epoch, ((loss, seconds), (expected, baseline)) in enumerate(zip(ours, theirs), 1):
        print(f"{epoch:5} {loss:9.5f} {expected:13.5f} {1e3 * seconds:9.1f} {1e3 * baseline:11.1f}")
    with torch.no_grad():
        right = NETWORK.scores(images[TRAINING:], *weights).argmax(1) == labels[TRAINING:]
    print(f"test accuracy: {int(right.sum())} of {len(right)}, {(accuracy := right.float().mean().item()):.1%}")
    return accuracy, [loss for loss, _ in ours], [loss for loss, _ in theirs]


if __name__ == "__main__":
    main()
