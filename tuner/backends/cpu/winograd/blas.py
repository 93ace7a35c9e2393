"""A lock that keeps a fork from happening during one of numpy's matrix products.

Before a fork, OpenBLAS ends its threads. If another thread's product is using them, that product
and the fork both wait for ever. So products on the path of a user's call hold this lock.
"""

import os
import threading

NO_FORK = threading.RLock()
os.register_at_fork(
    before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release
)
