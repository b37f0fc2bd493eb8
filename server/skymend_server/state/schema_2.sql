-- The model version that each drone last reported.
ALTER TABLE members ADD COLUMN model INTEGER NOT NULL DEFAULT 0;
-- The operator rolled back from a model of exactly these batches, a sorted JSON list of IDs, to the model `version`.
CREATE TABLE rollbacks (batches TEXT PRIMARY KEY, version INTEGER NOT NULL);
-- state: active, quarantined or dropped. drones and counts are JSON.
CREATE TABLE batches (
  id INTEGER PRIMARY KEY, key TEXT UNIQUE NOT NULL, created TEXT NOT NULL, drones TEXT NOT NULL, counts TEXT NOT NULL,
  held_out REAL NOT NULL, private INTEGER NOT NULL, sealing_key TEXT NOT NULL DEFAULT '',
  state TEXT NOT NULL DEFAULT 'active', note TEXT NOT NULL DEFAULT ''
);
CREATE TABLE batch_totals (
  batch INTEGER NOT NULL, sealing_key TEXT NOT NULL, settings TEXT NOT NULL, blocks TEXT NOT NULL, totals BLOB NOT NULL,
  PRIMARY KEY (batch, sealing_key)
);
CREATE TABLE offers (name TEXT PRIMARY KEY, config TEXT NOT NULL, content BLOB NOT NULL, time REAL NOT NULL);
CREATE TABLE sealings (key TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE sealing_replies (
  sealing TEXT NOT NULL, phase TEXT NOT NULL, name TEXT NOT NULL, content BLOB NOT NULL, words BLOB NOT NULL,
  PRIMARY KEY (sealing, phase, name)
);
CREATE TABLE deferred_drones (name TEXT PRIMARY KEY);
CREATE TABLE empty_admissions (id INTEGER PRIMARY KEY, tags TEXT NOT NULL);
-- An unfinished run of schema 1 covers no batch, so it cannot be resumed.
UPDATE runs SET ended = 1;
DROP TABLE journal;
CREATE TABLE journal (question TEXT PRIMARY KEY, blocks TEXT NOT NULL, totals BLOB NOT NULL);
