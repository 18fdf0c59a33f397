"""Inside a new network namespace: brings loopback up, then becomes the command in its arguments."""

import fcntl
import os
import socket
import struct
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 0x1

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    os.execvp(sys.argv[1], sys.argv[1:])
