"""Takes the secrets out of the values that were read from frames, and then cuts those values short."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from hangdoctor.model import Snapshot
from hangdoctor.model.variables import Inspection, Local
from hangdoctor.phrases import shortened
from hangdoctor.redact.known import in_variable
from hangdoctor.redact.secrets import snapshot_without
from hangdoctor.redact.spans import cut

_MOST_CHARACTERS = 200


def inspection_without_secrets(inspection: Inspection, named_texts: Collection[tuple[str, str]]) -> Inspection:
    """Return the inspection without what the names of these texts, or the texts themselves, show to be secret."""
    scrubbed = {text: cut(text, spans, Counter()) for name, text in named_texts if (spans := in_variable(name, text))}

    def local(name: str, value: str) -> Local:
        # A secret may be too short to be looked for everywhere, but not to be taken out where it stands whole.
        for text, rest in scrubbed.items():
            value = value.replace(repr(text), repr(rest))
        return Local(name, value)

    frames = (
        replace(frame, values=tuple(local(one.name, one.value) for one in frame.values)) for frame in inspection.frames
    )
    snapshot = snapshot_without(Snapshot(inspection=replace(inspection, frames=tuple(frames))), named_texts)
    return _cut_short(snapshot.inspection or Inspection())


def _cut_short(inspection: Inspection) -> Inspection:
    frames = []
    for frame in inspection.frames:
        values = (Local(local.name, shortened(local.value, _MOST_CHARACTERS)) for local in frame.values)
        frames.append(replace(frame, values=tuple(values)))
    return replace(inspection, frames=tuple(frames))
