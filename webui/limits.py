"""Sizes past which the page refuses at once."""

MOST_FORM_BYTES = 4 * 2**20
MOST_UPLOAD_BYTES = 256 * 2**20
# All that is imported at once, such as a backup. It waits on the disk, and not in memory.
MOST_ARCHIVE_BYTES = 16 * 2**30
MOST_SOCKET_BYTES = 2**20
MOST_MESSAGE_CHARACTERS = 200_000
# One message of an imported chat, with its versions and pictures.
MOST_ROW_BYTES = 32 * 2**20
MOST_NOTE_DEPTH = 10_000
MOST_PICTURES = 8
MOST_MEMBERS = 32
