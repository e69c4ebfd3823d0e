def keep(sample):
    return sample["x"] % 3 != 0


def negate(values):
    return -values
