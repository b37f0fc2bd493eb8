BEGIN TRANSACTION;
CREATE TABLE batch_images (batch TEXT NOT NULL, sample TEXT NOT NULL, file TEXT NOT NULL, example TEXT NOT NULL);
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','8914d94ce698c4ed7c0be318','5feceb66ffc86f38d952786c6d696c79c2dbc239dd4e91b46729d73a27fb57e9','{"path":"db0f24a39247c35f/0.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','a256502231c36ee69a09d18f','6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b','{"path":"db0f24a39247c35f/1.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','ec23d969f034f623860b3446','d4735e3a265e16eee03f59718b9b5d03019c07d8b6c51f90da3a666eec13ab35','{"path":"db0f24a39247c35f/2.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','5c62359ccf5a02c7250bb695','4e07408562bedb8b60ce05c1decfe3ad16b72230967de01f640b7e4729b49fce','{"path":"db0f24a39247c35f/3.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','197a369dbe909a7de9fda170','4b227777d4dd1fc61c6f884f48641d02b4d121d3fd328cb08b5531fcacdabf8a','{"path":"db0f24a39247c35f/4.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','368341627317028f9c471fde','ef2d127de37b942baad06145e54b0c619a1f22327b2ebbcfbec78f5564afe39d','{"path":"db0f24a39247c35f/5.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','cec617840cdafb6cf4f53eb6','e7f6c011776e8db7cd330b54174fd76f7d0216b612387a5ffcfb81e6f0919683','{"path":"db0f24a39247c35f/6.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','c3721e508d0502738bebec89','7902699be42c8a8e46fbbb4501726517e86b22c56a189f7625a6da49081b2451','{"path":"db0f24a39247c35f/7.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','457e848507e84e7c11a47693','2c624232cdd221771294dfbb310aca000a0df6ac8b66b696d90ef06fdefb64a3','{"path":"db0f24a39247c35f/8.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
INSERT INTO "batch_images" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','95c0da2536e27e9e5f29377b','19581e27de7ced00ff1ce50b2047e7a567c76b1cbaebabe5ef03f7c3017bb5b7','{"path":"db0f24a39247c35f/9.jpg","object":"roof","damaged":null,"mask":null,"scene_labels":null,"region":null}');
CREATE TABLE batches (key TEXT PRIMARY KEY, created TEXT NOT NULL, held_out REAL NOT NULL, labels TEXT, drones TEXT);
INSERT INTO "batches" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33','2027-01-08T16:26:51+00:00',0.0,'["roof"]','["d000", "d001", "d002"]');
CREATE TABLE fleet (authority TEXT NOT NULL);
INSERT INTO "fleet" VALUES('248c5c0c053eaf883ad87ed0f9069684bbfd7eb8016450585b211bc249449d52');
CREATE TABLE noise (multiplier REAL NOT NULL, batch TEXT NOT NULL DEFAULT '');
CREATE TABLE "pins" (subject TEXT PRIMARY KEY, value TEXT NOT NULL, run TEXT NOT NULL DEFAULT '') WITHOUT ROWID;
CREATE TABLE released (picture TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE runs (id TEXT PRIMARY KEY, pictures TEXT NOT NULL, released INTEGER NOT NULL DEFAULT 0, fresh INTEGER NOT NULL DEFAULT 0, changed INTEGER NOT NULL DEFAULT 0);
CREATE TABLE sealings (key TEXT PRIMARY KEY, state BLOB NOT NULL, phase TEXT NOT NULL, reply BLOB NOT NULL);
INSERT INTO "sealings" VALUES('0c374bf0606325d020581ea553f246e5ce98e2dc11a45bd2f413d3c2f8244f33',X'','',X'');
CREATE TABLE sent (
  id INTEGER PRIMARY KEY, time TEXT, kind TEXT, run TEXT, step TEXT, bytes INTEGER, sha256 TEXT, detail TEXT
);
INSERT INTO "sent" VALUES(1,'2027-01-08T16:26:49+00:00','join','','',723,'1a92d7fe3d73953134f3b802cfeddc2e468e158053a1989e811ff020d056eeab','this drone''s name and public key');
CREATE INDEX batch_images_by_batch ON batch_images (batch);
COMMIT;
PRAGMA user_version = 3;
