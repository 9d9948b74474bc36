"""Trees are searched exactly, with a proved lower bound. XGBoost, LightGBM and CatBoost go in alike."""

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.model_selection import train_test_split

import advfrontier as af

x, y = load_breast_cancer(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)
model = GradientBoostingClassifier(random_state=0).fit(x_train, y_train)

# Distances are in shares of each column's range.
schema = {"columns": {k: {"range": [0, 1.5 * top]} for k, top in enumerate(x.max(0))}}
result = af.evaluate(model, (x_test, y_test), "linf", schema=schema, samples=50)
print(f"Clean: {result.clean_accuracy:.0%}. Robust at 0.02: {result.robust_accuracy('linf', 0.02):.0%}")
print(f"The first sample: {result.certified('linf')[0]:.4f} to {result.distances('linf')[0]:.4f}")
