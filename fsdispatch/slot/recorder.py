"""Takes the record of what each task used and made, for every runner of programs."""

import glob
import os
import stat
from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from msgspec import structs

from fsdispatch.commands.declared import as_pattern
from fsdispatch.commands.environment import Environment, is_incidental
from fsdispatch.commands.folders import is_by_product
from fsdispatch.commands.scripts import SCRIPT_EXTENSIONS, is_script, is_shell_script
from fsdispatch.commands.stamps import Version, read_version, stamp_at, stamp_from
from fsdispatch.commands.words import Words, words_of_script
from fsdispatch.core.messages import Results
from fsdispatch.core.origin import GONE, Origin, Stamp
from fsdispatch.slot.file_uses import MAX_FILES, FileUses, Named, Naming
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.watched_folders import WatchedFolders
from fsdispatch.system.file_watch import APPEARED, CLOSED_AFTER_WRITE, Claim, FileWatch
from fsdispatch.system.files import new_file_mode
from fsdispatch.system.write_times import WriteTimes

SMALL_SCRIPT_BYTES = 1 << 16
_MAX_VERSIONS = 1000
_MAX_KEPT_READS = 1000
_OTHER_SCRIPTS = (".awk", ".m", ".gp", ".sed", ".do", ".sql", ".mk", "Makefile")
_SCRIPT_ENDINGS = (*SCRIPT_EXTENSIONS, *map(str.lower, _OTHER_SCRIPTS))
_NO_PATHS = frozenset[str]()


class Recorder:
    """One slot's recorder for one submission of a job. It works in the task's own folder."""

    def __init__(self, watch: FileWatch | None, setup: Setup) -> None:
        self.environment = Environment(setup.spec.env)
        self.writes = WriteTimes()
        self.uses: FileUses | None = None  # It is None between tasks.
        self._watch = watch
        self._setup = setup
        self._cwd = ""
        self._origin = Origin()
        self._lasting = Origin()  # A long-lived program has used this, for all its later tasks.
        self._claimed = _NO_PATHS
        self._reads = 0  # It counts the files that the recorder itself has read.
        self._versions: dict[str, tuple[Version, Words | None]] = {}
        self._sourced: set[str] = set()
        self._texts: dict[str, bytes] = {}  # These scripts, by digest, are yet to be stored.
        self._stored_texts: set[str] = set()

    @cached_property
    def folders(self) -> WatchedFolders:
        setup = self._setup
        roots = [setup.cwd, setup.source] if setup.spec.source == "folder" else [setup.cwd]
        if setup.spec.action == "script":  # A script runs in its own folder.
            is_inside = setup.source.startswith(setup.cwd + os.sep)
            roots = [setup.source, setup.cwd] if is_inside else [setup.source]
        return WatchedFolders(self._watch, roots[0], roots, f"{setup.token} {setup.edition}")

    def begin(self, cwd: str, words: Words) -> None:
        """Stamp all that a task names, before it starts."""
        folders = self.folders
        self._cwd, self._origin = cwd, Origin()
        self.uses = uses = FileUses(folders, self.writes, 0.0)
        uses.runs_a_script = self._setup.spec.action == "script"
        paths, reads = self._name_all(uses, words), self._reads
        # The other slots must know which files are this task's before any of them is opened.
        self._skip_news(
            frozenset(p for p, n in uses.named.items() if n.naming is not Naming.MENTION)
        )
        for word, path in paths:
            self._stamp(uses, word, path)
        # Our own reads must not pass for the task's. A script task reads its script anyway.
        if self._reads != reads and not uses.runs_a_script:
            self._skip_news(self._claimed)
        self.writes.start()
        uses.started = self._origin.started = folders.now()

    def add(self, words: Words) -> None:
        """Stamp some more of what the task that is about to start names."""
        assert self.uses is not None
        for word, path in self._name_all(self.uses, words):
            self._stamp(self.uses, word, path)

    def declare(self, depends: list[str], creates: list[str]) -> None:
        """Record what `--depends` and `--creates` name, which is relative to the job's folder."""
        assert self.uses is not None
        cwd = self._setup.cwd
        for pattern in (as_pattern(each, cwd) for each in depends):
            is_relative = not os.path.isabs(pattern)
            self._note_pattern(cwd, pattern)
            for match in glob.iglob(pattern, root_dir=cwd, recursive=True):
                path = os.path.join(cwd, match)
                if (stamp := stamp_at(path)) != GONE and not is_by_product(path):
                    name = self.folders.name_for(path, is_relative=is_relative)
                    self._origin.read[os.fsencode(name)] = self._version(path, stamp)[0].stamp
        for path in creates:
            here = os.path.relpath(os.path.join(cwd, path), self._cwd)
            self._name(self.uses, path if os.path.isabs(path) else here, Naming.TARGET)

    def claim(self, paths: frozenset[str]) -> None:
        """Charge these files to no record, since each belongs to one line of a filter."""
        assert self.uses is not None
        self._take_news(self.uses, (self._setup.token, paths))
        self._claimed = paths

    def has_written(self, now: Stamp) -> bool:
        """Say whether the program may have made this change to a file of one of its lines."""
        self.writes.sample()
        moments = (now.modified / 1e6, now.changed / 1e6) if self.folders.is_local else None
        return now == GONE or self.writes.could_have_written(0, moments)

    def add_program(self, word: str) -> None:
        """Record the program that PATH gives for a word, unless the system owns it."""
        path = self.environment.own_program(word)
        self._origin.programs[os.fsencode(word)] = os.fsencode(path)
        if path and (stamp := stamp_at(path)) != GONE:
            name = self.folders.name_for(os.path.abspath(path), is_relative=False)
            self._origin.read[os.fsencode(name)] = stamp

    def tick(self) -> None:
        """Keep up with a task that runs for long. It touches no file, since the share may hang."""
        if self.uses:
            self._take_news(self.uses)
            self.writes.sample()

    def end(self) -> Origin:
        """Return the record of the task that has just ended."""
        uses, origin, self.uses = self.uses, self._origin, None
        assert uses is not None
        self._take_news(uses)
        # The stamps come after this time, so the record that ends last has each file's last stamp.
        origin.ended = self.folders.now()
        if not uses.is_empty:
            self._record_files(uses, origin)
        if self.folders.unwatched or uses.has_lost_events:
            unwatched = self.folders.root_names if uses.has_lost_events else self.folders.unwatched
            origin.unwatched = list(map(os.fsencode, unwatched))
        if self._lasting.started:
            _add(origin, self._lasting)
        return origin

    def end_part(self) -> Origin:
        """Return the record of a program that goes on, and misses no event meanwhile."""
        assert self.uses is not None
        named, origin = self.uses.named, self.end()
        self._keep(origin)
        self._origin = Origin(started=origin.ended, appended=origin.appended)
        self.uses = FileUses(self.folders, self.writes, origin.ended)
        self.uses.named = named
        return origin

    def keep_reads_so_far(self) -> None:
        """Charge every later task with what has been read, apart from this task's own files."""
        assert self.uses is not None
        self._take_news(self.uses)
        loaded = Origin(started=self._origin.started, ended=self.folders.now())
        self._record_files(self.uses.without_named(), loaded)
        loaded.variables, loaded.salt = dict(self._origin.variables), self._origin.salt
        self._keep(loaded)

    def _keep(self, origin: Origin) -> None:
        """Charge these reads to every later task, since a long-lived program has made them."""
        lasting = self._lasting
        lasting.started = lasting.started or origin.started
        if len(lasting.read) + len(origin.read) <= _MAX_KEPT_READS:
            _add(lasting, origin)
        else:
            lasting.unwatched = list(map(os.fsencode, self.folders.root_names))

    def forget_kept(self) -> None:
        self._lasting = Origin()

    def store(self, results: Results, origin: Origin, tasks: Iterable[int]) -> None:
        """Add a record to some results. Neighbours that used the same things share one."""
        last = results.origins[-1] if results.origins else None
        if last and _uses_of(last) == _uses_of(origin):
            last.tasks += tasks
            last.ended = origin.ended
        else:
            results.origins.append(structs.replace(origin, tasks=list(tasks)))
        if self._texts:
            results.scripts.update(self._texts)
            self._texts.clear()

    def count_output(self, size: int) -> None:
        self.writes.output_bytes += size

    def task_ended(self, results: Results, task: int) -> None:
        if self.uses:
            self.store(results, self.end(), [task])

    def sending(self, results: Results, *, is_idle: bool) -> None:
        if is_idle:  # The other slots must learn that no task here has files of its own now.
            self.uses = None
            if self._claimed:
                self._skip_news(_NO_PATHS)

    def _name_all(self, uses: FileUses, words: Words) -> list[tuple[str, str]]:
        """Return the words whose files must be read before the task, each with its real path."""
        plain = words.plain
        for pattern in words.patterns:
            matches = list(islice(glob.iglob(pattern, recursive=True), MAX_FILES + 1))
            uses.has_lost_events |= len(matches) > MAX_FILES
            plain = [*plain, *matches, *([] if matches else [pattern])]
            self._note_pattern(self._cwd, pattern)
        self._name_targets(uses, words)
        self._note_variables(words.variables)
        self._note_sourced(words)
        paths = []
        for word in plain:
            if self.environment.has_program(word):
                self.add_program(word)
            if (path := self._name(uses, word, Naming.WORD)) and uses.named[path].is_read_first:
                paths.append((word, path))
        return paths

    def _note_pattern(self, cwd: str, pattern: str) -> None:
        start = glob.escape(self.folders.name_for(cwd, is_relative=True))
        self._origin.patterns.append(os.fsencode(os.path.normpath(os.path.join(start, pattern))))

    def _name_targets(self, uses: FileUses, words: Words) -> None:
        for word in words.replaced:
            self._name(uses, word, Naming.TARGET)
        for word in words.appended:
            if path := self._name(uses, word, Naming.TARGET):
                self._origin.appended.append(os.fsencode(uses.named[path].name))

    def _name(self, uses: FileUses, word: str, naming: Naming) -> str | None:
        """Prepare to see what happens to a file. Return its real path, unless it is missing."""
        folder, base = os.path.split(word)
        if "\0" in word or not (place := self.folders.place(self._cwd, folder)):
            return None
        path, named = place.real + base, Named(place.name + base, naming, place.is_watched)
        is_bare = not folder and "." not in base and place.is_watched
        if naming is Naming.MENTION or (is_bare and not self.folders.is_local):
            # On a share each missing name costs a request, and events show those that matter.
            uses.named.setdefault(path, named._replace(naming=Naming.MENTION))
            return None
        try:
            status = os.lstat(word)
            if stat.S_ISLNK(status.st_mode):
                status, (folder, base) = os.stat(word), os.path.split(os.path.realpath(word))
                if not (place := self.folders.place(self._cwd, folder)):
                    return None
                path, named = place.real + base, named._replace(is_watched=place.is_watched)
        except OSError:
            if naming is Naming.TARGET or not is_bare:
                uses.named.setdefault(path, named)
            return path if naming is Naming.TARGET else None
        if stat.S_ISDIR(status.st_mode):
            self.folders.add_named_folder(word, named.name.rstrip("/"))
            uses.named_folders.append(path.rstrip("/"))
        elif stat.S_ISREG(status.st_mode):
            if naming is Naming.WORD:
                # Data is read only afterwards. On a share, only opening it gives its true stamp.
                may_be_code = status.st_mode & 0o111 or base.lower().endswith(_SCRIPT_ENDINGS)
                is_read_first = bool(may_be_code) or not self.folders.is_local
                uses.named[path] = Named(*named[:3], stamp_from(status), is_read_first)
            else:
                uses.named.setdefault(path, named)
            return path
        return None

    def _stamp(self, uses: FileUses, word: str, path: str) -> None:
        named = uses.named[path]
        stamp = named.before if self.folders.is_local else stamp_at(path)
        version, mentions = self._version(path, stamp)
        uses.named[path] = named._replace(before=version.stamp)
        if mentions:
            folder = os.path.dirname(word)
            if folder:
                self.folders.add_named_folder(folder, os.path.dirname(named.name))
            self._name_targets(uses, mentions)
            self._note_mentions(uses, mentions)

    def _note_mentions(self, uses: FileUses, mentions: Words) -> None:
        self._note_variables(mentions.variables)
        self._note_sourced(mentions)
        uses.mentioned_patterns += (os.path.join(self._cwd, each) for each in mentions.patterns)
        for word in mentions.plain:
            if self.environment.has_program(word):
                self.add_program(word)
            self._name(uses, word, Naming.MENTION)

    def _note_sourced(self, words: Words) -> None:
        for word in words.sourced:
            self._sourced.add(os.path.realpath(os.path.join(self._cwd, word)))

    def _note_variables(self, names: list[str]) -> None:
        origin = self._origin
        for name in names:
            if not is_incidental(name):
                origin.salt = self._setup.token
                origin.variables[name] = self.environment.digest(name, origin.salt)

    def _version(self, path: str, stamp: Stamp) -> tuple[Version, Words | None]:
        """Read each version of a file once, and return what it mentions if it is a script."""
        known = self._versions.get(path)
        if known and structs.replace(known[0].stamp, digest="", is_code=False) == stamp:
            return known
        is_sourced = path in self._sourced
        if known and not (known[0].stamp.is_code or is_sourced):
            return Version(stamp), None  # It keeps changing, and our read would be an event.
        self._reads += 1
        version, mentions = read_version(path, stamp), None
        is_text = version.head and b"\0" not in version.head
        is_code = version.stamp.is_code or path.endswith(_OTHER_SCRIPTS)
        if is_text and (is_code or is_sourced):
            is_shell = is_sourced or is_shell_script(path, version.head)
            variables = self.environment.variables
            mentions = words_of_script(os.fsdecode(version.head), variables, is_shell=is_shell)
        if is_text and is_code:
            self._keep_text(version)
        if len(self._versions) > _MAX_VERSIONS:
            self._versions.clear()
        self._versions[path] = version._replace(head=b""), mentions
        return self._versions[path]

    def _keep_text(self, version: Version) -> None:
        digest = version.stamp.digest
        # Whoever may read the results must not thereby get to read a private script.
        is_private = self._readers & ~version.mode
        is_small = version.stamp.size <= SMALL_SCRIPT_BYTES
        if is_small and not is_private and digest not in self._stored_texts:
            self._stored_texts.add(digest)
            self._texts[digest] = version.head

    @cached_property
    def _readers(self) -> int:
        return new_file_mode() & 0o044

    def _record_files(self, uses: FileUses, origin: Origin) -> None:
        for folder in list(uses.new_folders):
            for path in self.folders.add_new_folder(folder):
                uses.note(APPEARED | CLOSED_AFTER_WRITE, path, self._is_claimed)
        for path in uses.unstamped_reads():
            if not (is_script(path, b"") or path in self._sourced):
                continue
            if (stamp := stamp_at(path)) != GONE and (mentions := self._version(path, stamp)[1]):
                self._note_mentions(uses, mentions)
        uses.take_back(uses.named)
        uses.record(origin, self._with_digest)
        # The submitter reads the list as tasks run.
        if self._list_name in origin.read and not uses.names(os.fsdecode(self._list_name)):
            del origin.read[self._list_name]

    @cached_property
    def _list_name(self) -> bytes:
        source = self._setup.source or self._setup.cwd
        return os.fsencode(self.folders.name_for(source, is_relative=True))

    def _with_digest(self, path: str, stamp: Stamp) -> Stamp:
        version, mentions = self._version(path, stamp)
        self._note_variables(mentions.variables if mentions else [])
        return version.stamp if version.stamp.has_same_size_and_time(stamp) else stamp

    def _is_claimed(self, path: str) -> bool:
        watch, job = self._watch, self._setup.token
        return path in self._claimed or (watch is not None and watch.is_claimed(job, path))

    def _take_news(self, uses: FileUses, claim: Claim | None = None) -> None:
        for mask, path in self._watch.news(claim) if self._watch else ():
            uses.note(mask, path, self._is_claimed)

    def _skip_news(self, claimed: frozenset[str]) -> None:
        if self._watch is None:
            return
        claim = None if claimed == self._claimed else (self._setup.token, claimed)
        self._claimed = claimed
        between = None
        for mask, path in self._watch.news(claim):
            if mask & APPEARED:
                between = between or FileUses(self.folders, self.writes, 0.0)
                between.note(mask, path, self._is_claimed)
        for folder in between.new_folders if between else ():
            list(self.folders.add_new_folder(folder))


def _uses_of(origin: Origin) -> tuple[object, ...]:
    return structs.astuple(origin)[3:]


def _add(origin: Origin, earlier: Origin) -> None:
    origin.read |= earlier.read
    origin.maybe_read |= earlier.maybe_read
    origin.variables |= earlier.variables
    origin.programs |= earlier.programs
    origin.salt = origin.salt or earlier.salt
    origin.patterns = list(dict.fromkeys(origin.patterns + earlier.patterns))
    origin.unwatched = list(dict.fromkeys(origin.unwatched + earlier.unwatched))
