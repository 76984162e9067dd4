-- Format version 1. Times are Unix seconds. A key names a conversation, and starts with its chat.

CREATE TABLE chats (
    name TEXT PRIMARY KEY,
    identity TEXT NOT NULL,
    first_start INTEGER NOT NULL,  -- nothing dated before this is answered
    read_until REAL                -- when the last complete catch-up began
) WITHOUT ROWID;

CREATE TABLE sessions (
    key TEXT PRIMARY KEY,
    session_id TEXT CHECK (session_id != ''),
    state TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    facts TEXT NOT NULL            -- the rest of the Session record, as JSON
) WITHOUT ROWID;

CREATE TABLE inbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    key TEXT NOT NULL,
    received_at REAL NOT NULL,
    state TEXT NOT NULL,           -- waiting, ignored, or the outcome
    reason TEXT NOT NULL DEFAULT '',
    urgent INTEGER NOT NULL DEFAULT 0,
    from_bot INTEGER,              -- NULL if neither a person nor another bot spoke
    attempts INTEGER NOT NULL DEFAULT 0,
    crashes INTEGER NOT NULL DEFAULT 0,
    settled_at REAL,
    reply TEXT,                    -- outbox.reply of its outcome
    body TEXT                      -- the Message as JSON; never kept for an ignored one
);
CREATE INDEX inbox_waiting ON inbox (key, urgent, seq) WHERE state = 'waiting';
CREATE INDEX inbox_queue ON inbox (seq) WHERE state = 'waiting';
CREATE INDEX inbox_running ON inbox (seq) WHERE state = 'waiting' AND attempts > 0;
CREATE INDEX inbox_key ON inbox (key);

CREATE TABLE outbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    reply TEXT NOT NULL,
    part INTEGER NOT NULL,
    key TEXT NOT NULL,
    created_at REAL NOT NULL,
    state TEXT NOT NULL DEFAULT 'pending',  -- then delivered or refused
    receipt TEXT NOT NULL DEFAULT '',       -- the chat's id for it, or why it was not sent
    payload TEXT,                           -- all that sending it takes; once delivered, only when
    UNIQUE (reply, part)
);
CREATE INDEX outbox_pending ON outbox (key, seq) WHERE state = 'pending';

CREATE TABLE audit (
    seq INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    key TEXT NOT NULL,
    event TEXT NOT NULL,
    detail TEXT NOT NULL
);
CREATE INDEX audit_key ON audit (key, at);

-- Small things that a chat must not forget, such as the reactions it has yet to remove.
CREATE TABLE notes (
    topic TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (topic, name)
) WITHOUT ROWID;
