"""What is kept on disk: the store, the run folder, findings, and the upgrade of old formats."""
