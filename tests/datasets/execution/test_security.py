"""A run's scheduler and workers accept only its own clients, and one connection's error does not reach another."""

import http.client
import socket
import ssl
import threading
from contextlib import ExitStack, closing

import psutil
import pytest
from distributed import Security
from distributed.comm import connect

from emsim.datasets.execution.cluster import start_local_cluster
from emsim.datasets.execution.security import create_credentials, dask_setup
from emsim.datasets.execution.sizing import WorkerPoolConfig


def create_socket_pair(security, stack):
    contexts = (security.get_listen_args("scheduler"), security.get_connection_args("client"))
    server, client = (
        stack.enter_context(
            context["ssl_context"].wrap_socket(endpoint, server_side=is_server, do_handshake_on_connect=False)
        )
        for context, endpoint, is_server in zip(contexts, socket.socketpair(), (True, False), strict=True)
    )
    handshake_thread = threading.Thread(target=server.do_handshake)
    handshake_thread.start()
    client.do_handshake()
    handshake_thread.join()
    return server, client


@pytest.mark.parametrize("is_preloaded", [False, True])
def test_broken_pipe_error_does_not_propagate_between_connections(monkeypatch, is_preloaded):
    security = create_credentials().build_security()
    if is_preloaded:
        monkeypatch.setattr(ssl.SSLContext, "sslsocket_class", ssl.SSLSocket)
        dask_setup(None)
        security = Security(**{name: getattr(security, name) for name in Security.__slots__})
    with ExitStack() as stack:
        (broken_socket, peer_socket) = create_socket_pair(security, stack)
        (healthy_socket, _) = create_socket_pair(security, stack)
        peer_socket.close()
        healthy_socket.setblocking(False)
        with pytest.raises((BrokenPipeError, ssl.SSLEOFError)):
            broken_socket.send(b"x")
        with pytest.raises(ssl.SSLWantReadError):
            healthy_socket.recv_into(bytearray(1))


def test_local_cluster_rejects_clients_without_credentials():
    async def request_identity(address, security):
        comm = await connect(
            address, timeout=0.5 if security is not run_security else 30, **security.get_connection_args("client")
        )
        try:
            await comm.write({"op": "identity"})
            return await comm.read()
        finally:
            await comm.close()

    with start_local_cluster(WorkerPoolConfig(1)) as cluster:
        client, run_security = cluster.client, cluster.client.security
        client.wait_for_workers(1, timeout=60)
        # This client trusts the run's certificate, so only the server can reject the connection.
        untrusted_security = create_credentials().build_security()
        untrusted_security.tls_ca_file = run_security.tls_ca_file
        for address in (client.scheduler.address, *client.nthreads()):
            assert client.sync(request_identity, address, run_security)["type"] in ("Scheduler", "Worker")
            for protocol, security in (("tls", untrusted_security), ("tcp", Security())):
                with pytest.raises(OSError):
                    client.sync(request_identity, address.replace("tls", protocol), security)
        http_ports = client.run(lambda dask_worker: dask_worker.http_server.port)
        for port in (client.cluster.scheduler.http_server.port, *http_ports.values()):
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/health")
                assert connection.getresponse().status == 404
        command_lines = [" ".join(child.cmdline()) for child in psutil.Process().children()]
        assert command_lines and not any("PRIVATE KEY" in line for line in command_lines)
