"""Sizes past which the page refuses at once."""

MOST_FORM_BYTES = 4 * 2**20
MOST_UPLOAD_BYTES = 256 * 2**20
MOST_SOCKET_BYTES = 2**20
MOST_MESSAGE_CHARACTERS = 200_000
