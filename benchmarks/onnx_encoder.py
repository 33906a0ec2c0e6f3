"""The paper's encoders in ONNX Runtime, in int8: the usual way to speed up a transformer on a CPU.

    python onnx_encoder.py LENGTH...    the offline encoder, in tokens a second
    python onnx_encoder.py --runtime    the runtime encoder's layers on one full window, in milliseconds

The graph is written as `quantize_dynamic` and the session's optimiser would leave an exported model, which saves a
minute of exporting. A whole batch shares one scale for its activations, so it is less exact than longhist.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from stock_encoder import CPU_BATCH, HEADS, LAYERS, SLOPES, WIDTH, batches, report

EVERY_TOKEN = 2**31
OFFLINE_QUERIES = [EVERY_TOKEN] * (LAYERS - 1) + [1]
"""How many of the last tokens each layer computes. The output is the last token's."""
RUNTIME_QUERIES = [81, 61, 41, 21, 1]
RUNTIME_TOKENS = 101


class Graph:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self) -> None:
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(0)

    def add(self, operator: str, *inputs: str | np.ndarray | list[int], **attributes: object) -> str:
        names = [value if isinstance(value, str) else self.constant(np.asarray(value)) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"node{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        codes = self.rng.integers(-127, 128, (inputs, outputs), np.int8)
        scales, zeros = np.full(outputs, inputs**-0.5 / 127, np.float32), np.zeros(outputs, np.int8)
        return self.add("DynamicQuantizeMatMul", x, codes, scales, zeros, domain="com.microsoft")

    def norm(self, x: str) -> str:
        return self.add("LayerNormalization", x, np.ones(WIDTH, np.float32))

    def last(self, x: str, counts: dict[int, int]) -> str:
        """The last so many along each of some axes."""
        if min(counts.values()) == EVERY_TOKEN:
            return x
        return self.add("Slice", x, [-count for count in counts.values()], [EVERY_TOKEN] * len(counts), [*counts])

    def block(self, x: str, queries: int, keys: int) -> str:
        qkv = self.add("Reshape", self.linear(self.norm(x), WIDTH, 3 * WIDTH), [0, 0, 3, HEADS, WIDTH // HEADS])
        qkv = self.add("Transpose", qkv, perm=[2, 0, 3, 1, 4])
        q, k, v = (self.add("Gather", qkv, np.array(part)) for part in range(3))
        logits = self.add("FusedMatMul", self.last(q, {2: queries}), k, transB=1, domain="com.microsoft")
        weights = self.add("Softmax", self.add("Add", logits, self.last("bias", {1: queries, 2: keys})))
        mixed = self.add(
            "Reshape", self.add("Transpose", self.add("MatMul", weights, v), perm=[0, 2, 1, 3]), [0, 0, -1]
        )
        x = self.add("Add", self.last(x, {1: queries}), self.linear(mixed, WIDTH, WIDTH))
        hidden = self.add("Gelu", self.linear(self.norm(x), WIDTH, 4 * WIDTH))
        return self.add("Add", x, self.linear(hidden, 4 * WIDTH, WIDTH))


def session(queries: Sequence[int], threads: int) -> onnxruntime.InferenceSession:
    graph, x = Graph(), "x"
    for count, keys in zip(queries, [EVERY_TOKEN, *queries], strict=False):
        x = graph.block(x, count, keys)
    shapes = {"x": ["users", "tokens", WIDTH], "bias": [HEADS, "tokens", "tokens"], x: ["users", 1, WIDTH]}
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items())
    model = helper.make_model(
        helper.make_graph(graph.nodes, "encoder", inputs, [output], graph.constants),
        opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def prepared(encoder: onnxruntime.InferenceSession, users: int, length: int) -> Callable[[], object]:
    """One batch, with its inputs and its ALiBi bias already made."""
    position = np.arange(length, dtype=np.float32)
    distance = position[:, None] - position
    distance[distance < 0] = 1e9
    x = np.random.default_rng(0).standard_normal((users, length, WIDTH), np.float32)
    return partial(encoder.run, None, {"x": x, "bias": np.float32(SLOPES)[:, None, None] * -distance})


def runtime_layers(threads: int = 1) -> Callable[[], object]:
    """The runtime encoder's layers on one request with a full window: no tokenizer, embeddings, towers or head."""
    return prepared(session(RUNTIME_QUERIES, threads), 1, RUNTIME_TOKENS)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", type=int, nargs="*", help="tokens in each user's history")
    parser.add_argument("--runtime", action="store_true")
    parser.add_argument("--threads", type=int, help="by default 1 for --runtime, and otherwise every CPU")
    args = parser.parse_args()
    if args.runtime == bool(args.lengths):
        parser.error("give either lengths or --runtime")

    if args.runtime:
        request = runtime_layers(args.threads or 1)
        print(json.dumps({"p50_ms": 1e3 * statistics.median(seconds_of(request) for _ in range(100))}))
    else:
        encoder = session(OFFLINE_QUERIES, args.threads or len(os.sched_getaffinity(0)))
        prepared(encoder, 1, 64)()
        report(args.lengths, sum(seconds_of(prepared(encoder, *shape)) for shape in batches(args.lengths, CPU_BATCH)))


if __name__ == "__main__":
    main()
