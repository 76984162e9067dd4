"""NIP-44 version 2: the encryption between a bot and its owner."""

import base64
import hmac
import secrets

from buzzactors.buzz.keys import Keys

MAX_PLAINTEXT = 65535


def conversation_key(mine: Keys, theirs: str) -> bytes:
    return hmac.digest(b"nip44-v2", mine.shared_x(theirs), "sha256")


def encrypt(key: bytes, text: str) -> str:
    plain, nonce = text.encode(errors="replace"), secrets.token_bytes(32)
    if not 0 < len(plain) <= MAX_PLAINTEXT:
        raise ValueError("NIP-44 takes 1 to 65,535 bytes")
    padded = len(plain).to_bytes(2) + plain.ljust(_padded_length(len(plain)), b"\0")
    sealed, mac_key = _chacha(key, nonce, padded)
    mac = hmac.digest(mac_key, nonce + sealed, "sha256")
    return base64.b64encode(b"\x02" + nonce + sealed + mac).decode()


def decrypt(key: bytes, payload: str) -> str:
    """Raises ValueError for anything that was not sealed with this key."""
    data = base64.b64decode(payload, validate=True)
    if len(data) < 99 or data[0] != 2:
        raise ValueError("not a NIP-44 version 2 payload")
    nonce, sealed, mac = data[1:33], data[33:-32], data[-32:]
    padded, mac_key = _chacha(key, nonce, sealed)
    length = int.from_bytes(padded[:2])
    if not hmac.compare_digest(mac, hmac.digest(mac_key, nonce + sealed, "sha256")):
        raise ValueError("the payload was sealed with another key")
    if not length or len(padded) != 2 + _padded_length(length):
        raise ValueError("the payload's padding is wrong")
    return padded[2 : 2 + length].decode()


def _chacha(key: bytes, nonce: bytes, data: bytes) -> tuple[bytes, bytes]:
    # Imported here: it takes 7 MiB that many bots never need.
    from cryptography.hazmat.primitives import ciphers, hashes
    from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

    material = HKDFExpand(hashes.SHA256(), 76, nonce).derive(key)
    cipher = ciphers.algorithms.ChaCha20(material[:32], bytes(4) + material[32:44])
    return ciphers.Cipher(cipher, None).encryptor().update(data), material[44:]


def _padded_length(length: int) -> int:
    step = max(32, (1 << (length - 1).bit_length()) // 8)
    return -(-length // step) * step
