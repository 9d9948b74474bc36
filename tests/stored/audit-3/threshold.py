def build():
    return lambda x: x[:, :1] - 0.5
