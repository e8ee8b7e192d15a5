"""Select, test and accept. No claim rests on `selection` or `schedule`."""
