BEGIN TRANSACTION;
CREATE TABLE audit (id INTEGER PRIMARY KEY, time TEXT, actor TEXT, action TEXT, detail TEXT);
INSERT INTO "audit" VALUES(1,'2027-01-08T16:26:49+00:00','operator','made the server','127.0.0.1:0');
CREATE TABLE batch_totals (
  batch INTEGER NOT NULL, sealing_key TEXT NOT NULL, settings TEXT NOT NULL, blocks TEXT NOT NULL, totals BLOB NOT NULL,
  PRIMARY KEY (batch, sealing_key)
);
INSERT INTO "batch_totals" VALUES(1,'9a19c45ac590b3494b878e07fdf71dc00cf4f204a192a5ce769b270f488ffb15','{"labels": ["roof"], "held_out": 0.0, "seed": 0, "client_count": 3, "transformer_budget": 43, "recipe": {"rounds": 30, "views": 120, "scene_views": 160, "components": 128, "hidden": 48, "rate": 0.03}, "block_size": 384}','{"all": [30, {"sum": [2]}]}',X'00000000000008400000000000001840');
CREATE TABLE batches (
  id INTEGER PRIMARY KEY, key TEXT UNIQUE NOT NULL, created TEXT NOT NULL, drones TEXT NOT NULL, counts TEXT NOT NULL,
  held_out REAL NOT NULL, private INTEGER NOT NULL, sealing_key TEXT NOT NULL DEFAULT '',
  state TEXT NOT NULL DEFAULT 'active', note TEXT NOT NULL DEFAULT ''
);
INSERT INTO "batches" VALUES(1,'0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','2027-01-08T16:26:52+00:00','["d000", "d001", "d002"]','{"roof": 30}',0.0,0,'9a19c45ac590b3494b878e07fdf71dc00cf4f204a192a5ce769b270f488ffb15','active','');
CREATE TABLE deferred_drones (name TEXT PRIMARY KEY);
CREATE TABLE empty_admissions (id INTEGER PRIMARY KEY, tags TEXT NOT NULL);
CREATE TABLE journal (question TEXT PRIMARY KEY, blocks TEXT NOT NULL, totals BLOB NOT NULL);
CREATE TABLE members (
  name TEXT PRIMARY KEY, state TEXT NOT NULL, invitation TEXT NOT NULL, expires TEXT NOT NULL,
  fingerprint TEXT NOT NULL DEFAULT '', last_contact TEXT NOT NULL DEFAULT ''
, model INTEGER NOT NULL DEFAULT 0);
INSERT INTO "members" VALUES('d000','active','7bb5be8012030ab06807b40264f57d3a','2027-01-08T17:26:49+00:00','69a3e93fc2541f2df07084b71ecbafd5','',0);
INSERT INTO "members" VALUES('d001','active','4a9619e02a71ff37459d63dfa7fb884f','2027-01-08T17:26:49+00:00','719df00a3b60cea43cfcdb040c655f92','',0);
INSERT INTO "members" VALUES('d002','active','44258896efc5d6c6e656fe186d8bc8ad','2027-01-08T17:26:50+00:00','8a15de14e2867f33f90fe1b9513a1d09','',0);
CREATE TABLE models (version INTEGER PRIMARY KEY, record TEXT NOT NULL, current INTEGER NOT NULL);
CREATE TABLE noise (run TEXT NOT NULL, multiplier REAL NOT NULL);
CREATE TABLE offers (name TEXT PRIMARY KEY, config TEXT NOT NULL, content BLOB NOT NULL, time REAL NOT NULL);
CREATE TABLE rollbacks (batches TEXT PRIMARY KEY, version INTEGER NOT NULL);
CREATE TABLE runs (
  number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, started TEXT NOT NULL, plan TEXT NOT NULL,
  released INTEGER NOT NULL DEFAULT 0, ended INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE sealing_replies (
  sealing TEXT NOT NULL, phase TEXT NOT NULL, name TEXT NOT NULL, content BLOB NOT NULL, words BLOB NOT NULL,
  PRIMARY KEY (sealing, phase, name)
);
CREATE TABLE sealings (key TEXT PRIMARY KEY, record TEXT NOT NULL);
COMMIT;
PRAGMA user_version = 2;
