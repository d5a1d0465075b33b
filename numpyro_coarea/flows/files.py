"""The file format of a flow.

Version 1 is an .npz archive. Its entry "header" is UTF-8 JSON, with the architecture, the
sites and the record. The other entries are arrays, named by their path in `Fitted`, so an attribute
that is renamed there needs an entry in `_released`.
"""

from dataclasses import asdict, replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from numpyro_coarea._released import as_stored
from numpyro_coarea._util import archive
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.flows.fingerprint import Fingerprint
from numpyro_coarea.flows.fit.architecture import Architecture
from numpyro_coarea.flows.fit.centring import Centring
from numpyro_coarea.flows.fit.domain import Domain
from numpyro_coarea.flows.fit.fitted import Fitted
from numpyro_coarea.flows.fit.options import BACKBONES
from numpyro_coarea.flows.networks.normalisers import (
    DataNormaliser,
    GridNormaliser,
    LatentNormaliser,
    Normaliser,
)
from numpyro_coarea.flows.networks.objectives import OBJECTIVES
from numpyro_coarea.flows.networks.subspace import NUM_LEADING, Subspace
from numpyro_coarea.flows.records import ErrorTerm, Ledger, Source, TrainingRecord
from numpyro_coarea.flows.trained import Trained
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.fields import describe, rebuild
from numpyro_coarea.flows.variables.schema import Input, Latent, Schema
from numpyro_coarea.flows.variables.supports import SUPPORT_NAMES, Support, as_tuples

VERSION = 1


def write(path: archive.PathLike, flow: Trained) -> None:
    fitted, fingerprint = flow.fitted, flow.fingerprint
    header = {
        "architecture": asdict(replace(fitted.architecture, fields=())),
        "fields": {name: describe(field) for name, field in fitted.architecture.fields},
        "domain": {"radius": fitted.domain.radius},
        "schema": asdict(flow.schema),
        "record": asdict(flow.record),
        as_stored("fingerprint"): fingerprint and asdict(fingerprint),
    }
    archive.write(path, "flow", VERSION, header, archive.named_leaves(fitted))


def load(path: archive.PathLike, model: Any, args: tuple, kwargs: dict | None) -> Trained:
    flow = _read(path)
    schema, fingerprint = flow.schema, flow.fingerprint
    if model is None:
        return flow
    bridge = Bridge(model, args, kwargs, schema.input_names)
    if bridge.schema.outline != schema.outline:
        raise ConstraintError(
            f"The flow in {path} has the sites {schema.outline}, but this model has "
            f"{bridge.schema.outline}. Pass the model and the arguments of its training."
        )
    if fingerprint is not None and not fingerprint.matches(bridge):
        raise ConstraintError(
            f"This model's prior, likelihood or constraints differ from those that the flow in "
            f"{path} was trained on. Pass the same model and arguments, or train again."
        )
    return flow._replace(bridge=bridge)


def _read(path: archive.PathLike) -> Trained:
    header, arrays = archive.read(path, "flow", VERSION)
    try:
        schema, fingerprint = _schema(header["schema"]), header[as_stored("fingerprint")]
        _require_known(path, "objective", [header["architecture"]["objective"]], OBJECTIVES)
        _require_known(path, "backbone", [header["architecture"]["backbone"]], BACKBONES)
        supports = [site.support.name for site in schema.latents if site.support]
        _require_known(path, "support", supports, SUPPORT_NAMES)
        fitted = archive.filled(_skeleton(header, schema, arrays), arrays)
        fitted = eqx.tree_at(lambda each: each.field, fitted, jax.device_put(fitted.field))
        fingerprint = fingerprint and _build(Fingerprint, fingerprint)
        return Trained(fitted, schema, _record(header["record"]), fingerprint, None)
    except ConstraintError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise archive.damaged(path, "flow", error) from error


def _require_known(path: archive.PathLike, part: str, names: list[str], known: Any) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ConstraintError(
            f"{path} uses the {part} {unknown[0]!r}, which this release does not have. "
            "Upgrade numpyro_coarea."
        )


def _skeleton(header: dict, schema: Schema, arrays: dict[str, np.ndarray]) -> Fitted:
    fields = tuple((name, rebuild(each)) for name, each in header["fields"].items())
    shape, key = _build(Architecture, header["architecture"], fields=fields), jax.random.key(0)
    state, data = np.ones(shape.size), np.zeros(schema.num_inputs)
    latents: Normaliser = LatentNormaliser(state, state, state)
    subspace = centring = None
    if shape.is_white:
        latents = GridNormaliser(fields[0][1], state, state)
    elif shape.size != schema.num_latents:
        subspace = Subspace(np.ones((schema.num_latents - NUM_LEADING, shape.size - NUM_LEADING)))
    if shape.is_centred:
        centring = jax.eval_shape(lambda: Centring.blank(key, shape.size, len(data)))
    knots = np.zeros((len(data), arrays["data.knots"].shape[-1]))
    landmarks = np.zeros((len(arrays["domain.landmarks"]), len(data)))
    return Fitted(
        jax.eval_shape(lambda: shape.build(key, latents, subspace)),
        latents,
        DataNormaliser(knots, data, np.eye(len(data))),
        Domain(landmarks, header["domain"]["radius"]),
        *(subspace, centring, shape),
    )


def _schema(fields: dict) -> Schema:
    latents = (
        _build(Latent, site, support=site["support"] and _build(Support, site["support"]))
        for site in fields["latents"]
    )
    return Schema(tuple(latents), tuple(_build(Input, site) for site in fields["inputs"]))


def _record(fields: dict) -> TrainingRecord:
    ledger = Ledger(tuple(_build(ErrorTerm, term) for term in fields["ledger"]["terms"]))
    return _build(TrainingRecord, fields, source=_build(Source, fields["source"]), ledger=ledger)


def _build(kind: type, fields: dict, /, **nested: Any) -> Any:
    """A frozen dataclass from JSON, which has turned its tuples into lists."""
    return kind(**dict(zip(fields, as_tuples(list(fields.values())), strict=True)) | nested)
