-- Each mailbox's unread mail, oldest first. New mail is entered many messages at a time: see axiowl/outbox/unread.py.
CREATE TABLE unread (lane TEXT NOT NULL, seq INTEGER NOT NULL, size INTEGER NOT NULL, PRIMARY KEY (lane, seq)) WITHOUT ROWID;
INSERT INTO unread SELECT lane, seq, size FROM messages WHERE phase != '' AND phase = 'inbox';

CREATE TRIGGER leaves_inbox AFTER UPDATE OF phase ON messages WHEN old.phase = 'inbox' AND new.phase != 'inbox'
BEGIN
    DELETE FROM unread WHERE lane = old.lane AND seq = old.seq;
END;
CREATE TRIGGER enters_inbox AFTER UPDATE OF phase ON messages WHEN old.phase != 'inbox' AND new.phase = 'inbox'
BEGIN
    INSERT INTO unread VALUES (new.lane, new.seq, new.size);
END;

-- All other unfinished mail: a lane's next message, and every lane's backlog at start-up, without reading the table.
DROP INDEX unfinished;
CREATE INDEX unfinished ON messages (lane, phase, seq, size) WHERE phase != '' AND phase != 'inbox';
