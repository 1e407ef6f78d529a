-- The journal's keys, all under "streamkit:".
--
--   stream:ID      hash: request, fingerprint, status, attempts, epoch; once it has finished, "CURSOR SNAPSHOT"
--   log:EPOCH:ID   list of items, each "CURSOR ENTRY" with the entry's id left empty
--   index:STATUS   ids in order of arrival; also index:all
--   expiry         finished ids, by when they go
--   labels         hash from a label to its id; label-of is the other way round, joined by LABEL_END
--   finished       the latest ids to finish, in order
--
-- The rules:
--
-- 1. One writer. The log's name is the fence: whoever takes a stream renames its log, and a writer can
--    only add to a log that exists. So a write is either part of the one history, or refused.
-- 2. No gap and no repeat. A write states the length that the log will have. A longer log means that the
--    write was repeated, and it is undone. A shorter one means that Redis has lost data, and the writer
--    puts the whole stream back with `restore`.
-- 3. No number is used twice. Epochs are Redis's clock in microseconds, and cursors count on from them,
--    so both still grow when Redis comes back with older data.
-- 4. A stream is in index:all and in the one index of its status, under the same score.
-- 5. Only a finished stream expires.
-- 6. Every op is safe to run twice, since a call that got no answer is sent again.

local VERSION = '1'
local REJOIN_MS = 30000 -- how long the log outlives its stream, for readers who are behind
local LABEL_END = '\255' -- a byte that UTF-8 never holds
local FINISHED = {done = true, error = true, aborted = true}
local STATUSES = {'pending', 'streaming', 'retrying', 'done', 'error', 'aborted'}

local ops, call = {}, redis.call
local time = call('TIME')
local now = time[1] * 1000000 + time[2]

local function digits(number) return string.format('%.0f', number) end
local function key(name) return 'streamkit:' .. name end
local function stream(id) return 'streamkit:stream:' .. id end
local function log(epoch, id) return 'streamkit:log:' .. epoch .. ':' .. id end
local function field(id, name) return call('HGET', stream(id), name) end
local function cursor_of(item) return tonumber(string.match(item or '0', '^%d+')) end

-- Fails if Redis is full. Redis checks only a script's first write, and only if that can take memory.
local function need_room() call('HSETNX', key('meta'), 'version', VERSION) end

-- Writes and news have one shape: id, epoch, the log's new length, the cursor before, the item.
local function publish(news)
  if #news > 0 then call('PUBLISH', ARGV[3], cmsgpack.pack(news)) end
end

local function own(id, worker, ticket)
  call('HSET', stream(id), 'owner', worker, 'ticket', ticket)
  call('HSET', key('owned:' .. worker), id, field(id, 'told') or '')
  call('ZREM', key('loose'), id)
end

local function disown(id)
  local worker = field(id, 'owner')
  if worker then
    call('HDEL', stream(id), 'owner', 'ticket')
    call('HDEL', key('owned:' .. worker), id)
    call('ZREM', key('suspects:' .. worker), id)
  end
end

local function labels_of(id)
  local joined = call('HGET', key('label-of'), id)
  return string.gmatch(joined and joined .. LABEL_END or '', '(.-)' .. LABEL_END)
end

-- Take `name` off the stream's labels, and with `add` put it back once.
local function relabel(id, name, add)
  local names = {add and name or nil}
  for other in labels_of(id) do
    if other ~= name then table.insert(names, other) end
  end
  if #names == 0 then return call('HDEL', key('label-of'), id) end
  call('HSET', key('label-of'), id, table.concat(names, LABEL_END))
end

local function unlist(id)
  for name in labels_of(id) do call('HDEL', key('labels'), name) end
  call('HDEL', key('label-of'), id)
  for _, status in ipairs(STATUSES) do call('ZREM', key('index:' .. status), id) end
  call('ZREM', key('index:all'), id)
  call('ZREM', key('expiry'), id)
end

-- Redis expires a stream's own keys; this takes it off the indexes. Returns whether more may be due.
local function prune(most)
  local ids = call('ZRANGEBYSCORE', key('expiry'), 0, now, 'LIMIT', 0, most)
  for _, id in ipairs(ids) do
    unlist(id)
    call('DEL', stream(id))
  end
  return #ids == most
end

local function set_status(id, status, attempts)
  local before = field(id, 'status')
  call('HSET', stream(id), 'status', status, 'attempts', attempts)
  if before ~= status then
    if before then call('ZREM', key('index:' .. before), id) end
    call('ZADD', key('index:' .. status), call('ZSCORE', key('index:all'), id) or 0, id)
  end
end

local function finish(id, retention, snapshot)
  disown(id)
  if snapshot then call('HSET', stream(id), 'snapshot', snapshot) end
  call('PEXPIRE', log(field(id, 'epoch'), id), snapshot and math.min(REJOIN_MS, retention) or retention)
  call('PEXPIRE', stream(id), retention)
  call('ZADD', key('expiry'), now + retention * 1000, id)
  call('XADD', key('finished'), 'MAXLEN', '~', 20000, '*', 'id', id)
  prune(2)
end

local function head(id)
  return cursor_of(call('LINDEX', log(field(id, 'epoch'), id), -1) or field(id, 'snapshot'))
end

local function next_epoch(id)
  local epoch = field(id, 'epoch')
  return digits(epoch and math.max(now, epoch + 1, head(id) + 1) or now)
end

local function item_of(cursor, status, attempts, deltas, chunks)
  return string.format('%s ["",%s,"%s",%d,%d]', cursor, chunks or '[]', status, attempts, deltas)
end

-- Discard whatever is stored, and begin a new log. Returns the epoch, which is its first cursor.
local function begin(id, request, fingerprint, status, attempts, deltas)
  need_room()
  local old, epoch = field(id, 'epoch'), next_epoch(id)
  if old then
    disown(id)
    call('ZREM', key('index:' .. field(id, 'status')), id)
    call('ZREM', key('expiry'), id)
    call('DEL', stream(id), log(old, id))
  else
    unlist(id)
    call('ZADD', key('index:all'), call('HINCRBY', key('meta'), 'arrivals', 1), id)
  end
  local item = item_of(epoch, status, attempts, deltas)
  call('HSET', stream(id), 'request', request, 'fingerprint', fingerprint, 'epoch', epoch)
  call('RPUSH', log(epoch, id), item)
  set_status(id, status, attempts)
  publish({id, epoch, 1, 0, item})
  return epoch
end

-- Shut out whoever has been writing. Returns the new epoch.
local function fence(id)
  local old, epoch = log(field(id, 'epoch'), id), next_epoch(id)
  if call('EXISTS', old) == 1 then call('RENAME', old, log(epoch, id)) end
  call('HSET', stream(id), 'epoch', epoch)
  disown(id)
  return epoch
end

-- Fence, and add an item that only changes the status and adds `chunks`.
local function mark(id, status, chunks)
  local epoch, attempts = fence(id), field(id, 'attempts')
  local last = call('LINDEX', log(epoch, id), -1)
  -- The count of deltas serves only estimates, so it is no loss where Lua cannot parse an entry.
  local parsed, found = pcall(cjson.decode, string.match(last or field(id, 'snapshot') or '', '%[.*'))
  local item = item_of(epoch, status, attempts, parsed and (last and found or found[1])[5] or 0, chunks)
  local before = head(id)
  publish({id, epoch, call('RPUSH', log(epoch, id), item), before, item})
  set_status(id, status, attempts)
  return epoch
end

local function reopen(id)
  call('PERSIST', log(mark(id, 'pending'), id))
  call('PERSIST', stream(id))
  call('HDEL', stream(id), 'deaths', 'allowance')
  call('ZREM', key('expiry'), id)
end

local function items(id, from) return table.concat(call('LRANGE', log(field(id, 'epoch'), id), from, -1), '\n') end

local function whole(id)
  local request, snapshot, told = unpack(call('HMGET', stream(id), 'request', 'snapshot', 'told'))
  return request and {request, snapshot or '', cursor_of(snapshot) == head(id) and '' or items(id, 0), told or ''}
end

-- What a writer needs to go on from.
local function place(id)
  local epoch = field(id, 'epoch')
  return {tonumber(epoch), call('LLEN', log(epoch, id)), head(id), field(id, 'fingerprint')}
end

local function each(list, action)
  local results = {}
  for at, member in ipairs(list) do results[at] = action(member) or false end
  return results
end

function ops.open()
  if call('HEXISTS', key('meta'), 'version') == 0 then need_room() end -- a full Redis can still be read
  return {call('HGET', key('meta'), 'version'), VERSION}
end

function ops.claim(claims)
  return each(claims, function(claim)
    local id, request, fingerprint, fresh = unpack(claim)
    local afresh = fresh or field(id, 'fingerprint') ~= fingerprint
    if afresh then begin(id, request, fingerprint, 'pending', 0, 0) end
    local status, found = field(id, 'status'), whole(id)
    if status == 'error' or status == 'aborted' then
      reopen(id)
    elseif status ~= 'done' and not afresh then
      fence(id)
    end
    return {afresh, found, place(id)}
  end)
end

-- Why a write found no log: 'gone' if the stream has expired or was lost, 'behind' if Redis has lost some
-- of it, else the status of what another has made of it.
local function missing(id, epoch, item)
  local stored = field(id, 'epoch')
  if not stored then return 'gone' end
  if tonumber(stored) > tonumber(epoch) then return field(id, 'status') end
  if cursor_of(field(id, 'snapshot')) ~= cursor_of(item) then return 'behind' end
end

-- `changes` are {id, status, attempts, snapshot} for the few writes that change more than the log.
function ops.write(writes, changes, retention)
  local failures, skipped = {}, nil
  for at = 1, #writes, 5 do
    local id, epoch, length, item = writes[at], writes[at + 1], writes[at + 2], writes[at + 4]
    local name = 'streamkit:log:' .. epoch .. ':' .. id
    local reached = call('RPUSHX', name, item)
    if reached ~= length then
      local why = reached < length and 'behind'
      if reached > 0 then call('RPOP', name) else why = missing(id, epoch, item) end
      if why then table.insert(failures, {id, why}) end
      skipped = skipped or {}
      skipped[id] = true
    end
  end
  for _, change in ipairs(changes) do
    local id, status, attempts, snapshot = unpack(change)
    if not (skipped and skipped[id]) then
      set_status(id, status, attempts)
      if snapshot then finish(id, retention, snapshot) end
    end
  end
  if call('PUBSUB', 'NUMSUB', ARGV[3])[2] > 0 then
    local news = skipped and {} or writes
    for at = 1, skipped and #writes or 0 do
      if not skipped[writes[at - (at - 1) % 5]] then table.insert(news, writes[at]) end
    end
    publish(news)
  end
  return {now, failures}
end

-- Put back streams that Redis has lost some of. For each: its new place, or false if another has it now.
function ops.restore(streams, worker, retention)
  return each(streams, function(saved)
    local id, epoch, request, fingerprint, status, attempts, deltas, snapshot = unpack(saved)
    if tonumber(field(id, 'epoch') or 0) > epoch then return false end
    local told = field(id, 'fingerprint') == fingerprint and field(id, 'told')
    snapshot = begin(id, request, fingerprint, status, attempts, deltas) .. ' ' .. snapshot
    call('HSET', stream(id), 'snapshot', snapshot, 'told', told or '')
    if FINISHED[status] then
      finish(id, retention, snapshot)
    elseif worker ~= '' then
      own(id, worker, '')
    end
    return place(id)
  end)
end

function ops.get(ids) return each(ids, whole) end

-- For each {id, cursor}: the items from that cursor's on, or else the snapshot and all the items.
function ops.read(wanted)
  return each(wanted, function(pair)
    local id, after = unpack(pair)
    local epoch = field(id, 'epoch')
    if not epoch then return false end
    if after == 0 then return {unpack(whole(id), 2, 3)} end
    local behind = head(id) - after
    local first = behind >= 0 and call('LINDEX', log(epoch, id), digits(-1 - behind))
    if cursor_of(first) == after then return {'', items(id, digits(-1 - behind))} end
    return {field(id, 'snapshot') or '', items(id, 0)}
  end)
end

-- Returns the streams found among the next `most`, and the last id looked at if there may be more.
function ops.list(status, after, most, newest_first, containing)
  if prune(1000) then return false end
  local from = after and call('ZSCORE', key('index:all'), after)
  if after and not from then return {{}, false} end
  local index, ids = key('index:' .. status)
  if newest_first then
    ids = call('ZREVRANGEBYSCORE', index, from and '(' .. from or '+inf', '-inf', 'LIMIT', 0, most)
  else
    ids = call('ZRANGEBYSCORE', index, from and '(' .. from or '-inf', '+inf', 'LIMIT', 0, most)
  end
  local found = {}
  for _, id in ipairs(ids) do
    if string.find(id, containing, 1, true) then
      table.insert(found, {id, field(id, 'status') or 'pending', field(id, 'attempts') or 0})
    end
  end
  return {found, #ids == most and ids[most] or false}
end

function ops.label(name, id)
  local before = call('HGET', key('labels'), name)
  if before then relabel(before, name, false) end
  call('HSET', key('labels'), name, id)
  relabel(id, name, true)
end

function ops.labelled(name) return call('HGET', key('labels'), name) end

function ops.counts()
  if prune(1000) then return false end
  return each(STATUSES, function(status) return {status, call('ZCARD', key('index:' .. status))} end)
end
