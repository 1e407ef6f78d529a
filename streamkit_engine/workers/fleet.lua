-- Who runs which stream. This follows journal.lua, and adds these keys and fields.
--
--   workers, fit     when each worker's lease ends; those that can run a stream
--   reports          what each worker says of itself
--   owned:WORKER     its streams, each with what the stream has been told
--   loose            streams that may have no task in the docket, by when to add one
--   suspects:WORKER  its streams that have been at several deaths, by how many such may run together
--   stream:ID        owner, ticket (the owner's task), told, deaths, allowance
--
-- A stream is always in one of four states. Every arrow to or from OWNED fences its log.
--
--   submit, retry --> LOOSE --queued--> QUEUED --take--> OWNED --its last write--> FINISHED
--                       ^                                  |
--                       +------ release, leave, bury ------+          abort leads there from any state
--
-- 1. A stream has at most one owner, and is in owned:WORKER exactly while its `owner` field says so.
-- 2. No stream is forgotten. One that is unfinished has an owner, a task or a place in `loose`, and it
--    leaves `loose` only once it is known to have one of the others. It may have several tasks: `take`
--    lets one of them run it, and drops the rest.
-- 3. Ownership ends by the owner's word, by an abort, or when its lease has run out. Only a live worker's
--    beat buries a dead one, and never just after Redis itself was away.
-- 4. Only Redis's clock is used.

local REQUEUE_AFTER = 5e6
local SUSPECT_AT, GUILTY_AT = 3, 4 -- deaths in a row with no progress in between
local FAILED = {error = true, aborted = true}

local function unfinished(id)
  local status = field(id, 'status')
  return status and not FINISHED[status]
end

local function stop(id, status, retention, chunks)
  mark(id, status, chunks)
  finish(id, retention)
  call('ZREM', key('loose'), id)
end

local function release(id)
  mark(id, 'pending')
  call('ZADD', key('loose'), 0, id)
end

-- For each job: 'queue' if it now needs a task, else 'same', 'conflict' or 'full'.
function ops.submit(jobs, retry, replace, max_pending)
  local due = now + REQUEUE_AFTER
  return {due, each(jobs, function(job)
    local id, request, fingerprint = unpack(job)
    local stored, status = unpack(call('HMGET', stream(id), 'fingerprint', 'status'))
    if stored ~= fingerprint then
      if stored and not replace then return 'conflict' end
      if max_pending and call('ZCARD', key('index:pending')) >= max_pending then return 'full' end
      begin(id, request, fingerprint, 'pending', 0, 0)
    elseif retry and FAILED[status] then
      reopen(id)
    else
      return 'same'
    end
    call('ZADD', key('loose'), due, id)
    return 'queue'
  end)}
end

function ops.retry(id)
  if not FAILED[field(id, 'status')] then return false end
  reopen(id)
  call('ZADD', key('loose'), now + REQUEUE_AFTER, id)
  return now + REQUEUE_AFTER
end

function ops.has_room() return (pcall(need_room)) end

-- Streams that need a task. They are given out again unless `queued` follows.
function ops.loose(most)
  local due, ids = now + REQUEUE_AFTER, call('ZRANGEBYSCORE', key('loose'), 0, now, 'LIMIT', 0, most)
  for _, id in ipairs(ids) do call('ZADD', key('loose'), due, id) end
  return {due, ids}
end

function ops.queued(ids, due)
  for _, id in ipairs(ids) do
    if tonumber(call('ZSCORE', key('loose'), id)) == due then call('ZREM', key('loose'), id) end
  end
end

function ops.abort(id, retention)
  if not unfinished(id) then return false end
  stop(id, 'aborted', retention)
  return true
end

function ops.tell(id, name, value)
  if not unfinished(id) then return false end
  local told, worker = field(id, 'told') or '', field(id, 'owner')
  -- The first value stands, or a yes could replace a no. The same again is a call that was retried.
  if string.find(told, name, 1, true) then return string.find(told, name .. value, 1, true) ~= nil end
  told = told .. name .. value
  call('HSET', stream(id), 'told', told)
  if worker then call('HSET', key('owned:' .. worker), id, told) end
  return true
end

-- For each {id, ticket}: the stream, or 'drop' for a task that is not needed, or 'later'.
function ops.take(deliveries, worker, lease)
  call('ZADD', key('workers'), now + lease, worker)
  return each(deliveries, function(delivery)
    local id, ticket = unpack(delivery)
    if not unfinished(id) then return 'drop' end
    local owner, held_by, deaths, allowance =
      unpack(call('HMGET', stream(id), 'owner', 'ticket', 'deaths', 'allowance'))
    if owner and owner ~= worker then return held_by == ticket and 'later' or 'drop' end
    local suspects = key('suspects:' .. worker)
    if allowance and not owner then
      local strictest = call('ZRANGE', suspects, 0, 0, 'WITHSCORES')[2] or allowance
      if call('ZCARD', suspects) >= math.min(allowance, strictest) then return 'later' end
    end
    fence(id)
    own(id, worker, ticket)
    if allowance then call('ZADD', suspects, allowance, id) end
    return {whole(id), place(id), tonumber(deaths or 0)}
  end)
end

function ops.release(ids, worker)
  return each(ids, function(id)
    if field(id, 'owner') == worker then release(id) else call('HDEL', key('owned:' .. worker), id) end
  end)
end

local function forget(worker)
  call('ZREM', key('workers'), worker)
  call('SREM', key('fit'), worker)
  call('HDEL', key('reports'), worker)
  call('DEL', key('owned:' .. worker), key('suspects:' .. worker))
end

function ops.leave(worker)
  ops.release(call('HKEYS', key('owned:' .. worker)), worker)
  forget(worker)
end

-- A job that kills a worker takes its neighbours with it. So after each death the suspects run in
-- groups half the size, and only one that dies with no other suspect beside it is blamed.
local function bury(worker, retention)
  local suspects, alone = {}, call('ZCARD', key('suspects:' .. worker)) == 1
  for _, id in ipairs(call('HKEYS', key('owned:' .. worker))) do
    if field(id, 'owner') == worker then
      local deaths = call('HINCRBY', stream(id), 'deaths', 1)
      if deaths >= GUILTY_AT and alone then
        local why = deaths .. ' workers in a row died or froze while running this stream'
        stop(id, 'error', retention, '[{"type":"error","kind":"WorkersDied","message":"' .. why .. '"}]')
      else
        if deaths >= SUSPECT_AT then table.insert(suspects, id) end
        release(id)
      end
    end
  end
  for _, id in ipairs(suspects) do call('HSET', stream(id), 'allowance', math.ceil(#suspects / 2)) end
  forget(worker)
end

-- Returns the time, the worker's streams, and how many workers are fit. `lease` is in microseconds.
function ops.beat(worker, lease, retention, report, fit, cleared)
  local last, calm = unpack(call('HMGET', key('meta'), 'beat', 'calm'))
  if now - (last or 0) > lease / 3 then -- Redis itself has been away: give everybody time to come back
    calm = now + lease / 2
    call('HSET', key('meta'), 'calm', calm)
  end
  call('HSET', key('meta'), 'beat', now)
  call('ZADD', key('workers'), now + lease, worker)
  call('HSET', key('reports'), worker, report)
  call(fit and 'SADD' or 'SREM', key('fit'), worker)
  for _, id in ipairs(cleared) do
    if field(id, 'owner') == worker then call('HDEL', stream(id), 'deaths', 'allowance') end
    call('ZREM', key('suspects:' .. worker), id)
  end
  if now > tonumber(calm or 0) then
    for _, dead in ipairs(call('ZRANGEBYSCORE', key('workers'), 0, now, 'LIMIT', 0, 4)) do bury(dead, retention) end
  end
  return {now, call('HGETALL', key('owned:' .. worker)), call('SCARD', key('fit'))}
end

function ops.workers()
  return each(call('ZRANGEBYSCORE', key('workers'), now, '+inf'), function(worker)
    return call('HGET', key('reports'), worker)
  end)
end

-- The ids that have finished since `position`, and those of `ids` that are finished or gone.
function ops.finished(position, ids)
  local found, feed = {}, key('finished')
  if position == '' then
    position = (call('XREVRANGE', feed, '+', '-', 'COUNT', 1)[1] or {'0-0'})[1]
  end
  for _, news in ipairs(call('XRANGE', feed, '(' .. position, '+', 'COUNT', 2000)) do
    position = news[1]
    table.insert(found, news[2][2])
  end
  for _, id in ipairs(ids) do
    if not unfinished(id) then table.insert(found, id) end
  end
  if #found == 0 then need_room() end -- in a full Redis nothing will finish, which the caller should hear
  return {position, found}
end

-- Shared limits, as the moments from which a request may go. Amounts are in microseconds of the limit.
-- Returns how long until the request's turn, if one is asked for, and how long all are paused.
function ops.limits(model, asks, request, tokens, correction, pause)
  local name = key('limits:' .. model)
  local stored = call('HMGET', name, 'requests', 'tokens', 'paused')
  local requests_at, tokens_at = tonumber(stored[1] or 0), (stored[2] or 0) + correction
  local paused = math.max(stored[3] or 0, pause > 0 and now + pause or 0)
  local turn = math.max(now, requests_at, tokens_at, paused)
  if asks then
    local unused = turn - 50000 -- a little may be made up, so that late timers cost no throughput
    requests_at, tokens_at = math.max(requests_at, unused) + request, math.max(tokens_at, unused) + tokens
  end
  if asks or correction ~= 0 or pause > 0 then
    call('HSET', name, 'requests', requests_at, 'tokens', tokens_at, 'paused', paused)
    call('EXPIRE', name, 86400)
  end
  return {turn - now, paused - now}
end
