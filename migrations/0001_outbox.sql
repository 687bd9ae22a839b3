CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

-- Other nodes tell from this that an outbox was replaced, and so has forgotten what they sent it.
INSERT INTO meta VALUES ('store_id', lower(hex(randomblob(16))));

-- The columns are described with the Message record in axiowl/outbox/message.py. Absent values are '' and 0.
CREATE TABLE messages (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    lane TEXT NOT NULL,
    to_name TEXT NOT NULL,
    provider TEXT NOT NULL,
    session_id TEXT NOT NULL,
    node TEXT NOT NULL,
    sender_lane TEXT NOT NULL,
    sender_name TEXT NOT NULL,
    sender_provider TEXT NOT NULL,
    sender_session TEXT NOT NULL,
    sender_node TEXT NOT NULL,
    identity TEXT NOT NULL,
    size INTEGER NOT NULL,
    digest TEXT NOT NULL,
    created_at REAL NOT NULL,
    run_id TEXT NOT NULL,
    receipt_for TEXT NOT NULL,
    key TEXT NOT NULL,
    method TEXT NOT NULL,
    origin TEXT NOT NULL,
    expires_at REAL NOT NULL,
    reason TEXT NOT NULL,
    state TEXT NOT NULL,
    phase TEXT NOT NULL,
    hold TEXT NOT NULL,
    released TEXT NOT NULL,
    mark TEXT NOT NULL,
    drops INTEGER NOT NULL,
    redelivered INTEGER NOT NULL,
    noticed TEXT NOT NULL,
    depth INTEGER NOT NULL,
    hops TEXT NOT NULL,
    reply_id TEXT NOT NULL,
    report_due INTEGER NOT NULL,
    updated_at REAL NOT NULL,
    trail TEXT NOT NULL,
    -- A message that has ended is on no lane, and one that is held says by what.
    CHECK (phase = '' OR (state != 'replied' AND state != 'failed' AND state != 'expired' AND state != 'cancelled')),
    CHECK ((state = 'held') = (hold != ''))
);

-- Apart from its message, so that a change of state does not rewrite a large body.
CREATE TABLE contents (seq INTEGER PRIMARY KEY, head TEXT NOT NULL, tail TEXT NOT NULL, body BLOB NOT NULL);

-- A lane's next message, and every lane's backlog at start-up, without reading the table.
CREATE INDEX unfinished ON messages (lane, phase, seq, size) WHERE phase != '';
-- A key sends once.
CREATE UNIQUE INDEX keys ON messages (key) WHERE key != '';
-- A local session has one attempt in flight.
CREATE UNIQUE INDEX attempts ON messages (lane) WHERE phase = 'attempt' AND node = 'local';
CREATE INDEX expiring ON messages (expires_at) WHERE expires_at > 0 AND (phase = 'queued' OR phase = 'inbox');
CREATE INDEX runs ON messages (run_id) WHERE run_id != '';
CREATE INDEX holds ON messages (hold) WHERE hold != '';
CREATE INDEX doubts ON messages (seq) WHERE phase = 'doubt';
CREATE INDEX reports ON messages (origin) WHERE report_due;

-- The loop brake: the last message handed to each session.
CREATE TABLE depths (lane TEXT PRIMARY KEY, depth INTEGER NOT NULL, hops TEXT NOT NULL, at REAL NOT NULL) WITHOUT ROWID;

-- Lines that commit with the change that they describe, and stay until the appender has synced them to their log.
CREATE TABLE evidence (id INTEGER PRIMARY KEY, log TEXT NOT NULL, last_seq INTEGER NOT NULL, lines BLOB NOT NULL);

-- So that a repeated create does not start a second session. The result is empty until it is known.
CREATE TABLE creates (id TEXT PRIMARY KEY, result TEXT NOT NULL, at REAL NOT NULL) WITHOUT ROWID;

-- The mirror of registry/agents.tsv, as JSON arrays: the last good view for a broker that cannot read that file.
CREATE TABLE agents (lane TEXT PRIMARY KEY, row BLOB NOT NULL) WITHOUT ROWID;

-- Agents that wrote to a node, which that node may therefore answer.
CREATE TABLE correspondents (node TEXT NOT NULL, lane TEXT NOT NULL, PRIMARY KEY (node, lane)) WITHOUT ROWID;

-- For each other node: the store that its mail was sent to, and the aliases that it last gave its agents, by lane.
CREATE TABLE peers (node TEXT PRIMARY KEY, store TEXT NOT NULL, aliases TEXT NOT NULL);

-- Other nodes' messages that were refused for good, so that a repeat gets the same answer.
CREATE TABLE refusals (
    node TEXT NOT NULL,
    id TEXT NOT NULL,
    code TEXT NOT NULL,
    message TEXT NOT NULL,
    at REAL NOT NULL,
    PRIMARY KEY (node, id)
) WITHOUT ROWID;
CREATE INDEX old_refusals ON refusals (at);
