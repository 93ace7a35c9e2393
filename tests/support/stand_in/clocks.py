"""The pretended NPU's time, in seconds. It passes only with launches, so runs repeat exactly."""

device_s = host_s = 0.0


def launch():
    global device_s, host_s
    device_s, host_s = device_s + 0.004, host_s + 0.005
