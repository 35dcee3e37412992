"""This module opens listening sockets for IPv4 and IPv6 addresses alike."""

import socket


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)
