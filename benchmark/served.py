"""A comparison with a server, against what the server alone needs for the same requests."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest.mock import patch

import httpx

import quantcheck
from benchmark.timing import command_cost, table
from quantcheck._engines.openai.client import Server, cold
from quantcheck._engines.openai.http import Connection
from zoo import servers, store

TITLE = "A server"


def section(scratch, _):
    recording, quiet = scratch / "recording", {"config": os.devnull, "progress": False}
    quantcheck.record(store.MODEL, out=recording, preset="quick", **quiet)
    with servers.vllm(store.quantized("w8a8")["w8a8"]) as url:
        rounds = noted(lambda: quantcheck.compare(recording, url, **quiet))
        bare = sent_again(rounds)
        whole = command_cost("compare", recording, url, "--config", os.devnull).seconds
    return [
        f"`compare RECORDING URL` under `quick`, start-up included, on a `vllm serve` of "
        f"{store.MODEL} in W8A8 that shares these cores. The bare client sends the same "
        f"{sum(len(requests) for _, requests in rounds)} requests, as many at a time, and "
        "parses no reply.",
        "",
        *table(
            ("Bare client, s", "`compare`, s", "Ratio"),
            [(f"{bare:.1f}", f"{whole:.1f}", f"{whole / bare:.2f}")],
        ),
    ]


def noted(run):
    """For each round: how many requests go at once, and the requests."""
    rounds, drain, exchange = [], Server.drain, Connection._exchange

    def noting_round(server, work, items, at_once):
        rounds.append((at_once, []))
        return drain(server, work, items, at_once)

    def noting_request(connection, *request):
        rounds[-1][1].append(request)
        return exchange(connection, *request)

    with (
        patch.object(Server, "drain", noting_round),
        patch.object(Connection, "_exchange", noting_request),
    ):
        run()
    return rounds


def sent_again(rounds):
    salts = {}

    def send(request):
        url, body, chunks = request
        if body and "cache_salt" in body:
            body = body | {"cache_salt": salts.setdefault(body["cache_salt"], cold()["cache_salt"])}
        with client.stream("POST" if body else "GET", url, json=body) as reply:
            list(islice(filter(None, reply.iter_lines()), chunks))

    with httpx.Client(timeout=None) as client:
        started = time.perf_counter()
        for at_once, requests in rounds:
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(send, requests))
        return time.perf_counter() - started
