"""A Qualtrics export has its question texts below the names, and columns about each response before the answers."""

from collections.abc import Sequence

from lvm_lightning.data.text import fold

_TITLES = {"StartDate": "start date", "EndDate": "end date", "ResponseId": "response id"}
_METADATA = (
    *("StartDate", "EndDate", "Status", "IPAddress", "Progress", "Duration (in seconds)", "Finished", "RecordedDate"),
    *("ResponseId", "RecipientLastName", "RecipientFirstName", "RecipientEmail", "ExternalReference"),
    *("LocationLatitude", "LocationLongitude", "DistributionChannel", "UserLanguage", "Q_RecaptchaScore"),
)


def header_rows(names: Sequence[str], below: Sequence[Sequence[str]]) -> int:
    """Count the rows below the names that Qualtrics added. Its xlsx files lack the row of ImportIds."""
    for count, row in enumerate(below[:2], 1):
        if any(cell.startswith('{"ImportId"') for cell in row):
            return count
    titles = dict(zip(names, map(fold, below[0] if below else ()), strict=False))
    return int(any(titles.get(name) == title for name, title in _TITLES.items()))


def metadata_columns(names: Sequence[str]) -> dict[str, str]:
    """Return the columns that record how a response was collected, each with the reason why it is not fitted."""
    why = "Qualtrics' own record of the response; data.columns or a type models it"
    return {name: why for name in names if name in _METADATA}
