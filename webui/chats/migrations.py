"""The schema of the chats' file, as the scripts that lead to it."""

# Each brings a file from the version before to its own. Add to the list; never edit an entry.
MIGRATIONS = (
    """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE chats (
        id TEXT PRIMARY KEY, character TEXT NOT NULL, title TEXT NOT NULL, model TEXT NOT NULL,
        note TEXT NOT NULL, note_depth INTEGER NOT NULL, updated REAL NOT NULL,
        imported TEXT NOT NULL
    );
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE, position INTEGER NOT NULL,
        role TEXT NOT NULL, chosen INTEGER NOT NULL, speaker TEXT NOT NULL,
        is_hidden INTEGER NOT NULL, sent REAL NOT NULL, imported TEXT NOT NULL,
        UNIQUE (chat, position)
    );
    CREATE TABLE swipes (
        message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE, number INTEGER NOT NULL,
        text TEXT NOT NULL, reasoning TEXT NOT NULL, figures TEXT, PRIMARY KEY (message, number)
    );
    CREATE TABLE inspections (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE, number INTEGER NOT NULL,
        prompt TEXT NOT NULL, lore TEXT NOT NULL, UNIQUE (message, number)
    );
    """,
    """
    ALTER TABLE chats ADD character_name TEXT NOT NULL DEFAULT '';
    ALTER TABLE chats ADD members TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE chats ADD turn_order TEXT NOT NULL DEFAULT 'all';
    ALTER TABLE chats ADD is_story INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE chats ADD persona TEXT NOT NULL DEFAULT '';
    ALTER TABLE chats ADD system TEXT NOT NULL DEFAULT '';
    ALTER TABLE chats ADD settings TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE chats ADD sampler TEXT NOT NULL DEFAULT '';
    ALTER TABLE chats ADD lorebooks TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE chats ADD variables TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE chats ADD parent TEXT NOT NULL DEFAULT '';
    ALTER TABLE chats ADD is_whole INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE messages ADD character TEXT NOT NULL DEFAULT '';
    ALTER TABLE messages ADD receipt TEXT NOT NULL DEFAULT '';
    CREATE TABLE pictures (
        id INTEGER PRIMARY KEY AUTOINCREMENT, chat TEXT NOT NULL,
        message INTEGER REFERENCES messages ON DELETE CASCADE, jpeg BLOB NOT NULL
    );
    CREATE INDEX pictures_of_messages ON pictures (message);
    CREATE TABLE personas (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, description TEXT NOT NULL,
        is_usual INTEGER NOT NULL
    );
    INSERT INTO personas SELECT
        'first',
        coalesce((SELECT value FROM settings WHERE name = 'user'), ''),
        coalesce((SELECT value FROM settings WHERE name = 'persona'), ''),
        1
    WHERE EXISTS (SELECT * FROM settings WHERE value != '');
    DROP TABLE settings;
    """,
    """
    ALTER TABLE chats ADD greeted TEXT NOT NULL DEFAULT '';
    ALTER TABLE chats ADD origin TEXT NOT NULL DEFAULT '';
    ALTER TABLE swipes ADD model TEXT NOT NULL DEFAULT '';
    ALTER TABLE swipes ADD variables TEXT;
    ALTER TABLE personas ADD picture BLOB NOT NULL DEFAULT x'';
    CREATE INDEX chats_by_origin ON chats (origin);
    CREATE TABLE unsigned_chats (chat TEXT PRIMARY KEY REFERENCES chats ON DELETE CASCADE);
    INSERT INTO unsigned_chats SELECT id FROM chats WHERE is_whole AND NOT is_story;
    """,
)
