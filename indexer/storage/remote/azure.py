"""Azure Blob Storage, through adlfs."""

from azure.core import exceptions

from indexer.storage.remote.retries import StatusError, asked_wait
from indexer.storage.remote.store import Store


class AzureStore(Store):
    """Azure's errors are no `OSError`, so any other store would take each of them for final."""

    transient_errors = (*Store.transient_errors, exceptions.AzureError)

    def _status(self, error: Exception) -> StatusError | None:
        reply = error.response if isinstance(error, exceptions.HttpResponseError) else None
        if reply is None or (reply.status_code or 0) < 400:
            return super()._status(error)
        status, headers = int(reply.status_code or 0), dict(getattr(reply, "headers", {}))
        return StatusError(status, headers.get("x-ms-error-code", ""), asked_wait(status, headers))
