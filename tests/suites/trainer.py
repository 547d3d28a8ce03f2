"""usage: trainer.py URL OWN_CHECKPOINT [store]

Plays a trainer on a simulated card: broadcasts other weights to a server of several cards, and then its own again.
With `store`, the communicator's id goes through PyTorch's TCPStore, as it does from vLLM's StatelessProcessGroup.
"""

import base64
import ctypes
import json
import pickle
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import httpx

URL, CHECKPOINT = sys.argv[1], Path(sys.argv[2])
UINT8, FLOAT32, PACKED_BYTES = 1, 7, 50_000
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
Tensors = dict[str, tuple[dict[str, Any], bytes]]
library, http = ctypes.CDLL("libnccl.so.2"), httpx.Client(base_url=URL, trust_env=False, timeout=300)
communicator, background = ctypes.c_void_p(), ThreadPoolExecutor(1)


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def call(name: str, *arguments: object) -> None:
    assert getattr(library, name)(*arguments) == 0, name


def post(path: str, body: object = None) -> Any:
    reply = http.post(path, json=body or {})
    assert reply.status_code == 200, reply.text
    return reply.json()


def on_card(data: bytes) -> ctypes.c_uint64:
    address = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(len(data)))
    call("cuMemcpyHtoDAsync_v2", address, data, ctypes.c_size_t(len(data)), None)
    return address


def open_store(port: int, size: int, unique_id: UniqueId) -> object:
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", port, size, is_master=True, timeout=timedelta(seconds=300), use_libuv=False)
    store.set("broadcast_from/0/0", pickle.dumps(unique_id))
    return store


def join() -> None:
    context, unique_id, size = ctypes.c_void_p(), UniqueId(), 1 + http.get("/get_world_size").json()["world_size"]
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("ncclGetUniqueId", ctypes.byref(unique_id))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uses_store = sys.argv[3:] == ["store"]
    by_store = {"master_address": "127.0.0.1", "master_port": port}
    info = by_store if uses_store else {"nccl_unique_id_b64": base64.b64encode(bytes(unique_id)).decode()}
    body = {"init_info": info | {"rank_offset": 1, "world_size": size}}
    joined = background.submit(post, "/init_weight_transfer_engine", body)
    _store = uses_store and open_store(port, size, unique_id)
    call("ncclCommInitRank", ctypes.byref(communicator), size, unique_id, 0)
    one = on_card(bytes(4))
    call("ncclAllReduce", one, one, ctypes.c_size_t(1), FLOAT32, 0, communicator, None)
    call("cuStreamSynchronize", None)
    joined.result()


def send(tensors: Tensors, packed: bool) -> None:
    entries = [entry for entry, _ in tensors.values()]
    info = {"names": list(tensors), "dtype_names": [DTYPES[entry["dtype"]] for entry in entries]}
    info |= {"shapes": [entry["shape"] for entry in entries]}
    body = {"update_info": info | {"packed": packed, "packed_buffer_size_bytes": PACKED_BYTES}}
    received, broadcasts = background.submit(post, "/update_weights", body), [b""]
    for _, data in tensors.values():
        broadcasts[-1] += data
        if not packed or len(broadcasts[-1]) > PACKED_BYTES:
            broadcasts.append(b"")
    for data in filter(None, broadcasts):
        address = on_card(data)
        call("ncclBroadcast", address, address, ctypes.c_size_t(len(data)), UINT8, 0, communicator, None)
    call("cuStreamSynchronize", None)
    received.result()


def read() -> Tensors:
    tensors = {}
    for file in CHECKPOINT.glob("*.safetensors"):
        data = file.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        entries = {name: entry for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"}
        tensors |= {name: (entry, data[start:][slice(*entry["data_offsets"])]) for name, entry in entries.items()}
    return tensors


def answers() -> list[Any]:
    body = {"prompt": [5] * 20, "max_tokens": 2, "temperature": 0, "logprobs": 1}
    replies = [http.post("/v1/completions", json=body, headers={"X-data-parallel-rank": rank}) for rank in "01"]
    return [reply.json()["choices"] for reply in replies]


own, before = read(), answers()
join()
post("/start_weight_update")
zeros = {name: (entry, bytes(len(data))) for name, (entry, data) in own.items() if "down_proj" in name}
send(zeros, packed=False)
assert answers() == before
post("/finish_weight_update")
changed = answers()
assert changed[0] == changed[1] != before[0]

post("/start_weight_update")
send({"model.norm.weight": ({"dtype": "BF16", "shape": [3]}, bytes(6))}, packed=False)
assert "model.norm.weight" in http.post("/finish_weight_update", json={}).json()["error"]["message"]
assert answers() == changed

post("/start_weight_update")
for half in (list(own.items())[::2], list(own.items())[1::2]):
    send(dict(half), packed=True)
post("/finish_weight_update")
assert answers() == before
print(f"{len(own)} tensors have reached every rank")
