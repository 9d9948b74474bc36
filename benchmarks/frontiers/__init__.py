"""The findings of "Adversarial Frontiers" on the zoo, and what rankings cost. Every part resumes."""
