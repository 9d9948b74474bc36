"""A made-up table of loans, in which an applicant can change some columns and not others."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import advfrontier as af

rng = np.random.default_rng(0)
loans = pd.DataFrame(
    {
        "age": rng.integers(18, 80, 500),
        "income": rng.uniform(15_000, 120_000, 500),
        "cards": rng.integers(0, 6, 500),
        "home": rng.choice(["own", "rent", "other"], 500),
    }
)
merit = loans.age / 40 + loans.income / 30_000 - loans.cards / 2 + (loans.home == "own")
decisions = np.where(merit > 2.5, "grant", "refuse")
encoder = make_column_transformer((OneHotEncoder(), ["home"]), remainder=StandardScaler())
model = make_pipeline(encoder, LogisticRegression()).fit(loans, decisions)

schema = {
    "columns": {
        "age": {"immutable": True},
        "income": {"range": [0, 200_000], "scale": 10_000},  # so 10,000 more is a distance of 1
        "cards": {"range": [0, 10], "scale": 1, "integer": True},
    }
}
result = af.evaluate(model, (loans, decisions), "l1", schema=schema, samples=40, budget=500)
print(f"Clean: {result.clean_accuracy:.0%}. Robust at distance 1: {result.robust_accuracy('l1', 1):.0%}")
