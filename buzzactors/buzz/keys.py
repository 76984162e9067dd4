"""Keys and BIP-340 signatures."""

import re
import secrets
from functools import lru_cache

import bech32
from btclib_secp256k1 import ecdh, ssa, xonly

_HEX_KEY = re.compile(r"[0-9a-f]{64}")


class Keys:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.public = xonly.from_prvkey(secret)[0].hex()
        self._signer = ssa.Signer(secret)

    @classmethod
    def generate(cls) -> "Keys":
        return cls(secrets.token_bytes(32))

    @property
    def nsec(self) -> str:
        return _encode("nsec", self.secret)

    def sign(self, digest: bytes) -> str:
        return self._signer.sign(digest).hex()

    def shared_x(self, public: str) -> bytes:
        point = ecdh.shared_point(b"\x02" + bytes.fromhex(public), self.secret)
        assert point
        return point[1:]


def verify(public: str, digest: bytes, signature: str) -> bool:
    try:
        return len(public) == 64 and ssa.verify(
            digest, bytes.fromhex(public), bytes.fromhex(signature)
        )
    except ValueError:
        return False


@lru_cache(1024)  # bech32 is pure Python
def npub(public: str) -> str:
    return _encode("npub", bytes.fromhex(public))


def is_hex_id(text: str) -> bool:
    return bool(_HEX_KEY.fullmatch(text))


def parse_private(value: object) -> Keys:
    try:
        return Keys(_decode("nsec", value))
    except ValueError:
        raise ValueError("give a private key: 64 hex digits, or nsec1…") from None


def parse_public(value: object) -> str:
    try:
        key = _decode("npub", value)
        if not xonly.pubkey_verify(key):
            raise ValueError
    except ValueError:
        raise ValueError("give a public key: 64 hex digits, or npub1…") from None
    return key.hex()


def _decode(prefix: str, value: object) -> bytes:
    text = str(value).strip().strip("\"'").lower().removeprefix("nostr:")
    if is_hex_id(text):
        return bytes.fromhex(text)
    found, groups = bech32.bech32_decode(text)[:2]
    data = bytes(bech32.convertbits(groups or [], 5, 8, False) or [])
    if found != prefix or len(data) != 32:
        raise ValueError
    return data


def _encode(prefix: str, data: bytes) -> str:
    return bech32.bech32_encode(prefix, bech32.convertbits(data, 8, 5) or [])
