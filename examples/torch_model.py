"""A torch model that takes standardised inputs, on scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits

import advfrontier as af

x, y = map(torch.tensor, load_digits(return_X_y=True))
x = x.float()  # 0..16
mean, std = x.mean(), x.std()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(150):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(model((x[100:] - mean) / std), y[100:]).backward()
    optimiser.step()

result = af.evaluate(model.eval(), (x[:100], y[:100]), ["linf", "l0"], bounds=(0, 16), mean=mean, std=std)
print(f"Clean: {result.clean_accuracy:.0%}")
print(f"Robust to a change of 1 in every value: {result.robust_accuracy('linf', 1):.0%}")
print(f"Robust to any change of 2 values: {result.robust_accuracy('l0', 2):.0%}")
