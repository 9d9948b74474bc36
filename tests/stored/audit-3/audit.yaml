version: 1
model: {path: "threshold.py:build"}
data: {path: data.npz}
threats: {linf: {eps: 0.1, certify: crown}}
attack: {budget: 200}
gates: {min_certified_accuracy: {linf: 0.5}}
evidence: {frameworks: [iso-24029]}
output: {formats: [json]}
