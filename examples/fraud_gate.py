"""From a raw table of payments and a fitted pipeline to a gate on the recall of fraud under attack."""

import tempfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import advfrontier as af

# Made-up payments with ids, dates and missing values, and a pipeline that takes them as they are.
rng, count, folder = np.random.default_rng(0), 3000, Path(tempfile.mkdtemp(prefix="fraud-gate-"))
is_fraud = rng.random(count) < 0.15
payments = pd.DataFrame(
    {
        "id": [f"P-{number:05}" for number in range(count)],
        "date": pd.date_range("2025-01-01", periods=count, freq="h"),
        "channel": rng.choice(["app", "shop", "web"], count),
        "amount": rng.gamma(2 + 5 * is_fraud, 50).round(2),
        "account_days": np.where(rng.random(count) < 0.1, np.nan, rng.gamma(4 - 3 * is_fraud, 100).round()),
        "attempts": (attempts := 1 + rng.poisson(1 + 4 * is_fraud)),
        "declined": rng.binomial(attempts, 0.1 + 0.5 * is_fraud),
        "outcome": np.where(is_fraud, "fraud", "normal"),
    }
)
train, test = payments[:2000], payments[2000:]
steps = ("drop", ["id", "date"]), (OneHotEncoder(), ["channel"])
encoder = make_column_transformer(*steps, remainder="passthrough")
model = make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=30, max_depth=4, random_state=0))
joblib.dump(model.fit(train.drop(columns="outcome"), train.outcome), folder / "model.joblib")
test.to_csv(folder / "test.csv", index=False)

# What a fraudster can do. A change by a column's `scale` is a distance of 1.
(folder / "schema.yaml").write_text("""
label: outcome
columns:
  channel: {categories: [app, shop, web], scale: 2}   # a switch moves two one-hot values
  amount: {range: [0, 5000], scale: 100}
  account_days: {range: [0, 5000], scale: 30, integer: true, direction: up}   # one can only wait
  attempts: {range: [1, 50], scale: 1, integer: true}
  declined: {range: [0, 50], scale: 1, integer: true}
constraints: ["declined <= attempts"]
""")
(folder / "audit.yaml").write_text("""
model: {path: model.joblib, allow_pickle: true}
data: {path: test.csv, table_schema: schema.yaml}
goal: {attack_class: fraud}
threats: {l1: 1}
gates:
  min_robust_accuracy: 0.6   # the recall of fraud under attack
  min_clean_accuracy: 0.85   # on all rows, so that flagging everything cannot pass
""")

# In CI this is `advfrontier audit audit.yaml --out audit`, whose exit code is the verdict.
record = af.audit(folder / "audit.yaml", out=folder / "audit")
print(*(f"{gate.state}: {gate.message}" for gate in record.gates), sep="\n")
print(f"Verdict: {record.verdict}. The report is {folder / 'audit' / 'report.html'}")
