BEGIN TRANSACTION;
CREATE TABLE noise (multiplier REAL NOT NULL);
CREATE TABLE released (picture TEXT PRIMARY KEY) WITHOUT ROWID;
INSERT INTO "released" VALUES('picture');
CREATE TABLE runs (id TEXT PRIMARY KEY, pictures TEXT NOT NULL, released INTEGER NOT NULL DEFAULT 0);
INSERT INTO "runs" VALUES('run','["picture"]',1);
CREATE TABLE sent (
  id INTEGER PRIMARY KEY, time TEXT, kind TEXT, run TEXT, step TEXT, bytes INTEGER, sha256 TEXT, detail TEXT
);
INSERT INTO "sent" VALUES(1,'2027-01-04T14:48:18+00:00','join','','',0,'e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855','this drone''s name and public key');
CREATE TABLE unmasked (question TEXT PRIMARY KEY, survivors TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "unmasked" VALUES('question','["north-1"]');
COMMIT;
PRAGMA user_version = 1;
