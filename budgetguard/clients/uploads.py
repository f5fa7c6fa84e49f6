"""The one upload that is not passed untouched: a batch's input file, whose lines are capped and bounded."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from budgetguard.clients.wire import Response, Sending, Wire, with_body
from budgetguard.endpoints.base import Site, word
from budgetguard.endpoints.batches import cap_batch_file, manifest_key
from budgetguard.endpoints.bodies import open_upload, uploads
from budgetguard.errors import LedgerUnavailable
from budgetguard.ledger import Ledger
from budgetguard.ledger.schema import Note

_IN_MEMORY = 8 * 2**20


class BatchUpload(NamedTuple):
    site: Site
    fields: dict[str, Any]
    files: Any
    most_output: int | None

    async def send(self, ledger: Ledger, wire: Wire, sending: Sending) -> Response:
        [(field, file)] = uploads(self.files)
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as capped:
            lines = open_upload(file)
            manifest = await wire.runtime.offload(
                lambda: cap_batch_file(self.site, lines, capped, self.most_output)
            )
            name, _, *rest = (
                file if isinstance(file, tuple) else (Path(str(getattr(file, "name", "upload"))).name, None)
            )
            content = capped if self.site.config.mode == "enforce" else open_upload(file)
            request = with_body(sending.request, data=self.fields, files=[(field, (name, content, *rest))])
            response = await wire.send(request, **sending.options)
        # If the note is lost, a batch on this file is refused, and the file can be uploaded again.
        with contextlib.suppress(ValueError, LedgerUnavailable):
            reply = msgspec.json.decode(await wire.read(response), type=dict) if response.is_success else {}
            if file_id := word(reply, "id"):
                key, value = manifest_key(file_id), msgspec.to_builtins(manifest)
                await ledger.write(wire.runtime, lambda tx: tx.save(Note(key, tx.now, value)), keep=True)
        return response
