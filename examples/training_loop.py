"""Adversarial training, with a check after each epoch. Neither call changes the model's mode or gradients."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import advfrontier as af

x, y = map(torch.tensor, load_digits(return_X_y=True))
x = x.float() / 16
validation = DataLoader(TensorDataset(x[:100], y[:100]), batch_size=50)

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Dropout(0.2), torch.nn.Linear(32, 10)
)
optimiser = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    for inputs, labels in DataLoader(TensorDataset(x[100:], y[100:]), batch_size=64, shuffle=True):
        attacked = af.attack(model, inputs, labels, "linf", eps=0.05, steps=3)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(attacked), labels).backward()
        optimiser.step()
    result = af.evaluate(model, validation, "linf", budget=100)
    robust = result.robust_accuracy("linf", 0.05)
    print(f"Epoch {epoch}: clean {result.clean_accuracy:.0%}, robust at 0.05 {robust:.0%}")
