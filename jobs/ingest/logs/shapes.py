"""Columns and fields come and go between a source's files. A file is read as having all of them, the missing as null.

A *shape* is how the ledger remembers a type: None if only nulls were seen, "boolean", "text" for any other single
value, a list of one shape, or a dict of shapes.
"""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from longhist.jobs.ingest.logs.inputs import Inputs

Types = Mapping[str, pa.DataType]


def shape_of(types: Types) -> dict[str, Any]:
    return {name: _shape(kind) for name, kind in types.items()}


def known_types(shapes: Iterable[Mapping[str, Any]], inputs: Inputs) -> Types:
    """All that the mapping reads and some file has had. Where files disagree, the first of `shapes` stands."""
    distinct = {json.dumps(shape): shape for shape in shapes}.values()
    narrowed = (inputs.narrow({name: _type(inner) for name, inner in shape.items()}) for shape in distinct)
    return functools.reduce(_filled_fields, narrowed, dict[str, pa.DataType]())


def filled(own: Types, known: Types) -> Types:
    """A file's own types, with what is `known` where it has nothing."""
    return {name: _for_spark(kind) for name, kind in _filled_fields(own, known).items()}


def _filled(own: pa.DataType, known: pa.DataType) -> pa.DataType:
    if pa.types.is_list(own) and pa.types.is_list(known):
        return pa.list_(_filled(own.value_type, known.value_type))
    if pa.types.is_struct(own) and pa.types.is_struct(known):
        return pa.struct(_filled_fields(_fields(own), _fields(known)))
    return known if pa.types.is_null(own) else own


def _filled_fields(own: Types, known: Types) -> dict[str, pa.DataType]:
    taken = {name.lower() for name in own}  # Spark cannot tell "Ad" from "ad"
    kept = {name: kind for name, kind in known.items() if name in own or name.lower() not in taken}
    return kept | {name: _filled(kind, known.get(name, kind)) for name, kind in own.items()}


def _for_spark(kind: pa.DataType) -> pa.DataType:
    """Spark takes neither an unknown type nor a struct without fields."""
    if pa.types.is_list(kind):
        return pa.list_(_for_spark(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _for_spark(field.type) for field in kind} or {"...": pa.string()})
    return pa.string() if pa.types.is_null(kind) else kind


def _shape(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return shape_of(_fields(kind))
    if pa.types.is_list(kind):
        return [_shape(kind.value_type)]
    return None if pa.types.is_null(kind) else "boolean" if pa.types.is_boolean(kind) else "text"


def _type(shape: Any) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct({name: _type(inner) for name, inner in shape.items()})
    if isinstance(shape, list):
        return pa.list_(_type(shape[0]))
    return pa.null() if shape is None else pa.bool_() if shape == "boolean" else pa.string()


def _fields(struct: pa.DataType) -> Types:
    return {field.name: field.type for field in struct}
