"""Which of the host's addresses and network interfaces are a process's own."""

import ipaddress
from socket import AF_INET, AF_INET6, gaierror, getaddrinfo, gethostname

import psutil

from kvbaton.setup_error import SetupError


def advertised(host: str) -> str:
    """Where others can reach a process that listens at `host`. For a wildcard in a pod, this is the pod's address."""
    if not _resolve(host).is_unspecified:
        return host
    try:
        return str(_resolve(gethostname()))
    except gaierror:
        return gethostname()


def interface_of(host: str, advice: str) -> str:
    """The network interface that has `host`'s address. `advice` ends the error message if there is none."""
    try:
        wanted = _resolve(host)
    except gaierror:
        raise SetupError(f"{host} has no address: {advice}") from None
    if wanted.is_loopback:  # lo lists only one of the loopback addresses
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family in (AF_INET, AF_INET6) and _resolve(each.address) == wanted for each in addresses):
            return name.partition(":")[0]  # eth0:1 is a second address of eth0
    raise SetupError(f"no network interface has the address {wanted}: {advice}")


def _resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(getaddrinfo(host, None)[0][4][0])
