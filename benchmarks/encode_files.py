"""What `longhist encode` does, with Parquet files in place of Delta tables, for a machine with no deltalake.

It reads and resolves timelines, encodes them and writes fp16 vectors, each in its own threads. It leaves out the
fingerprints and the commits. `encoder.py` runs it.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from longhist.model.inference.encoding import BatchEncoder
from longhist.model.inference.runner import ComingVectors
from longhist.model.inputs.history import Timelines
from longhist.model.inputs.resolution import resolve
from longhist.model.workers import in_parallel

READERS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("timelines", type=Path, nargs="+")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    encoder, tokens = BatchEncoder.load(args.model, device=args.device), []
    ads = [name for name, kind in encoder.manifest.surfaces.items() if kind == "ads"]

    def read(file: Path) -> Timelines:
        return resolve(parquet.read_table(file), ads)

    def write(numbered: tuple[int, ComingVectors]) -> None:
        number, vectors = numbered
        halves = vectors.result().astype(np.float16)
        assert np.isfinite(halves).all()
        column = pa.FixedSizeListArray.from_arrays(halves.ravel(), halves.shape[1])
        parquet.write_table(pa.table({"vector": column}), f"vectors-{number}.parquet")

    def count(more: int) -> None:
        if not tokens:  # on a GPU, the kernels have now been compiled and checked
            print(f"Encoding with {args.model}, in {encoder.runner.precision}", file=sys.stderr, flush=True)
        tokens.append(more)

    chunks = encoder.encode_each(in_parallel(read, args.timelines, READERS), count)
    files = len(list(in_parallel(write, enumerate(chunks), workers=1)))
    print(json.dumps({"files": files, "tokens": sum(tokens)}))


if __name__ == "__main__":
    main()
