"""Every figure of the race: python -m benchmarks.race"""
